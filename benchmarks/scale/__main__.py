"""Preparation time, memory, cache reuse and resuming on large files: python -m benchmarks.scale SST2_TRAIN"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.support.product import Finished, command, measured
from trainer.checkpoints.store import CheckpointStore


def write_rows(source: Path, count: int, path: Path) -> None:
    """Real sentences, each made distinct by its row number."""
    header, *rows = source.read_text().splitlines()
    with path.open("w") as file:
        file.write(header + "\n")
        file.writelines(f"{number} {row}\n" for number, row in zip(range(count), itertools.cycle(rows)))


def move_checkpoint(folder: Path, step: int) -> None:
    """Makes the latest checkpoint a later step's, in place of the hours of training that would reach it."""
    store = CheckpointStore(str(folder / "checkpoints"), keep=1)
    if checkpoint := store.latest():
        store.save(step, dict(checkpoint.arrays), checkpoint.record | {"step": step})
        store.wait()


def measure(source: Path, count: int, folder: Path) -> None:
    write_rows(source, count, folder / "train.tsv")
    settings: dict[str, Any] = {
        "Model.name": "google/bert_uncased_L-2_H-128_A-2",
        "Data.train": str(folder / "train.tsv"),
        "Run.output_dir": str(folder / "run"),
        "Training.log_every": 1,
    }

    def train_to(step: int) -> Finished:
        return measured(command(settings | {"Training.steps": step}), TRAINER_CACHE=str(folder / "cache"))

    first, early, late_step = train_to(200), train_to(201), 3 * count // 32
    move_checkpoint(folder / "run", late_step)
    late = train_to(late_step + 1)
    reused = not any(line.startswith("Tokenising") for _, line in early.lines)
    print(
        f"{count:,} rows: prepared in {first.first('Model') - early.first('Model'):.0f} s, "
        f"peak memory {max(run.peak_gb for run in (first, early, late)):.2f} GB, cache reused: {reused}; "
        f"resuming reaches step 201 in {early.first('step '):.1f} s and step {late_step + 1:,} in "
        f"{late.first('step '):.1f} s",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="SST-2's train.tsv")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    options = parser.parse_args()
    for count in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            measure(options.source, count, Path(folder))


if __name__ == "__main__":
    main()
