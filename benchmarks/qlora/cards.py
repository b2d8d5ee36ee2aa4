"""QLoRA's peak memory on mock cards, beside the plan's: python -m benchmarks.qlora.cards

Each case trains a Llama for two steps, or generates with it, on a card that is no larger than it must fit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.support import synthetic
from tests.mock_cuda import build, patches

GIB = 2**30
_ROOT = Path(__file__).resolve().parents[2]
_QLORA = {"Model.quantization": "nf4", "Model.lora_rank": 16, "Hardware.precision": "bfloat16"}
_NEW_TOKENS = 64


class Case(NamedTuple):
    model: str
    length: int
    card_gib: int
    kernels: str = "auto"
    work: tuple[str, ...] = ("training",)


class Usage(NamedTuple):
    """Bytes on the card."""

    resident: int  # the weights and the optimizer's state
    peak: int
    plan: int


CASES = {
    "8b": Case("llama3-8b", 2048, 12),
    "8b-long": Case("llama3-8b", 16384, 24),
    "8b-plain": Case("llama3-8b", 16384, 24, kernels="off"),
    "shallow": Case("llama3-shallow", 32, 4, work=("training", "generation")),  # for tests/gpu/test_qlora.py
}


def _skip_loading() -> None:
    """Leaves the weights' variables unfilled, since values mean nothing on the mock.

    Drawing billions of them would take minutes, and the host would have to hold them for the card.
    """
    mock.patch("trainer.models.transformer.Transformer.load").start()


def _settings(case: Case, root: Path) -> dict[str, Any]:
    """A step has two micro-batches of one row."""
    prompts = root / "prompts.jsonl"
    prompts.write_text(json.dumps({"prompt": "w0 " * case.length}) + "\n")
    return synthetic.full_rows(case.model, "causal_lm", root, 2, case.length) | {
        **_QLORA,
        "Training.micro_batch_size": 1,
        "Hardware.kernels": case.kernels,
        "Data.predict": str(prompts),
        "Generation.max_new_tokens": _NEW_TOKENS,
    }


def _train(session: Any) -> int:
    for prepared in session.calls([range(1, 2), range(2, 3)]):
        session.runner(prepared.call).read_metrics()
    return session.plan.footprint.total


def _generate(session: Any) -> int:
    """The session's model stands in for a loaded one, so its optimizer's state is added to the plan."""
    from trainer.engine.inference import Inference
    from trainer.planning.planner import Planner, row_widths

    task, model = session.task, session.model
    prompts = session.job.datasets.dataset("predict")
    plan = Planner(task, model, prompts.split, row_widths(task, prompts), session.planner.target).plan()
    list(Inference(task, model, prompts, session.runtime, plan).run_batches())
    return plan.footprint.total + session.plan.footprint.moments


def _run_on_cards(case: Case) -> dict[str, Usage]:
    """Runs in a process that has the mock cards. It stops before the export, which needs no card."""
    from benchmarks.support import sessions

    # isort: split
    import tensorflow as tf

    def read(figure: str) -> int:
        return tf.config.experimental.get_memory_info("GPU:0")[figure]

    patches.apply(also=_skip_loading)
    usages = {}
    with tempfile.TemporaryDirectory() as root:
        session = sessions.open_session(sessions.bindings(_settings(case, Path(root))))
        resident = read("current")
        for work in case.work:
            plan = {"training": _train, "generation": _generate}[work](session)
            usages[work] = Usage(resident, read("peak"), plan)
            tf.config.experimental.reset_memory_stats("GPU:0")
    return usages


def measure(name: str) -> dict[str, Usage]:
    """The usage of each kind of work in this case."""
    case = CASES[name]
    card = {"MOCK_CUDA_MIB": str(1024 * case.card_gib)}
    # The values are garbage in any case, so large copies are skipped, and the host need not hold the card.
    environment = os.environ | card | {"MOCK_CUDA_MOVE_LIMIT": "4096"}
    environment |= build.environment(environment)
    command = [sys.executable, "-m", "benchmarks.qlora.cards", "--on-cards", name]
    printed = subprocess.check_output(command, cwd=_ROOT, env=environment, text=True)
    return {work: Usage(*figures) for work, figures in json.loads(printed.splitlines()[-1]).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["8b", "8b-long"], choices=list(CASES))
    parser.add_argument("--on-cards", choices=list(CASES), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_cards:
        print(json.dumps(_run_on_cards(CASES[options.on_cards])))
        return
    for name in options.cases:
        case = CASES[name]
        for work, usage in measure(name).items():
            print(
                f"{name}: {work} at {case.length:,} tokens on {case.card_gib} GiB: "
                f"resident {usage.resident / GIB:.2f} GiB, peak {usage.peak / GIB:.2f} GiB, "
                f"plan {usage.plan / GIB:.2f} GiB ({usage.plan / usage.peak - 1:+.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
