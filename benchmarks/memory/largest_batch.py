"""The largest micro-batch that the memory formula allows, as Markdown.

python -m benchmarks.memory.largest_batch
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support import synthetic
from benchmarks.support.sessions import bindings
from trainer import load_config
from trainer.data.split import Split
from trainer.jobs.job import Job
from trainer.planning.memory import GIB
from trainer.planning.planner import Planner, Target

LENGTHS = (64, 128, 256, 320, 384, 512)
MEMORIES = (8, 12, 16, 80)
# From the README of google-research/bert: float32, on a 12 GB Titan X.
GOOGLE = {"bert-base": (64, 32, 16, 14, 12, 6), "bert-large": (12, 6, 2, 1, 0, 0)}
_MOST = 2**14


def largest(job: Job, model: Any, length: int, memory: int, recompute: bool) -> int:
    """With the whole batch in one micro-batch, as in Google's table."""
    target = Target("GPU", "a card", 1, "float16", memory * GIB)
    planner = Planner(job.task, model, Split("train", ""), {"tokens": length}, target)
    planner.replica_batch_size = 1  # so that no size counts as accumulating
    return planner.max_rows(recompute, _MOST)


def table() -> list[str]:
    lines = [
        "| Model | Length | Google, 12 GB (measured by Google) |"
        + "".join(f" {each} GiB (computed) |" for each in MEMORIES),
        "|---" * (3 + len(MEMORIES)) + "|",
    ]
    with tempfile.TemporaryDirectory() as root:
        for name, published in GOOGLE.items():
            config = load_config([], bindings({"Model.name": synthetic.model(name, Path(root))}))
            job = Job(config, "train", with_weights=False)
            model = job.build("float16")
            for length, theirs in zip(LENGTHS, published, strict=True):
                ours = (
                    " / ".join(
                        str(largest(job, model, length, memory, recompute)) for recompute in (False, True)
                    )
                    for memory in MEMORIES
                )
                lines.append(f"| {name} | {length} | {theirs} | {' | '.join(ours)} |")
    return lines


if __name__ == "__main__":
    print("\n".join(table()))
