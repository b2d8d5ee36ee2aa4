"""Embeddings, distillation and preferences on real data, scored on held-out rows.

python -m benchmarks.learning DATA_FOLDER
"""

import argparse
import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import trainer
from benchmarks.support import pairs
from benchmarks.support.product import json_lines

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
STUDENTS_ROWS = 8000
SEEDS = range(3)


def run(file: str, folder: Path, settings: dict[str, Any], mode: str = "train") -> dict[str, Any]:
    settings = settings | {"Run.output_dir": str(folder)}
    return trainer.run(
        trainer.load_config([file], [f"{name}={value!r}" for name, value in settings.items()]), mode
    )


def over_seeds(scores: list[float]) -> str:
    return f"{statistics.fmean(scores):.4f} ({min(scores):.4f} to {max(scores):.4f})"


def embedding(data: Path, folder: Path) -> str:
    header, *lines = (data / "stsb/dev.tsv").read_text().splitlines(keepends=True)
    for name, half in (("first", lines[::2]), ("second", lines[1::2])):
        (folder / f"{name}.tsv").write_text("".join([header, *half]))
    paraphrases = pairs.written(folder / "pairs.jsonl", pairs.paraphrases(data))
    files = {
        "paraphrases, on STS-B dev": (paraphrases, data / "stsb/dev.tsv"),
        "half of STS-B dev, on the other": (folder / "first.tsv", folder / "second.tsv"),
    }
    results = []
    for name, (train, evaluation) in files.items():
        settings: dict[str, Any] = {
            "Model.name": TINY_BERT,
            "Data.train": str(train),
            "Data.eval": str(evaluation),
        }
        settings |= {"Training.epochs": 3, "Optimizer.learning_rate": 3e-4}
        before = run("gin/tasks/embedding.gin", folder / name, settings, "eval")["spearman"]
        after = [
            run("gin/tasks/embedding.gin", folder / f"{name} {seed}", settings | {"Run.seed": seed})[
                "spearman"
            ]
            for seed in SEEDS
        ]
        results.append(f"{name}: {before:.4f} to {over_seeds(after)}")
    return f"Spearman after {'; '.join(results)}"


def distillation(data: Path, folder: Path) -> str:
    header, *lines = (data / "sst2/train.tsv").read_text().splitlines(keepends=True)
    (folder / "train.tsv").write_text("".join([header, *lines[:STUDENTS_ROWS]]))
    settings = {"Data.train": str(folder / "train.tsv"), "Data.eval": str(data / "sst2/dev.tsv")}
    variants: dict[str, dict[str, Any]] = {
        "alone": {"Distillation.teacher": None},
        "weight 0.5": {},
        "weight 1": {"Distillation.weight": 1},
    }
    results = []
    for name, variant in variants.items():
        scores = [
            run(
                "gin/recipes/tiny_student.gin",
                folder / f"{name} {seed}",
                settings | variant | {"Run.seed": seed},
            )["accuracy"]
            for seed in SEEDS
        ]
        results.append(f"{name} {over_seeds(scores)}")
    return f"Accuracy on SST-2 dev: {', '.join(results)}"


def preference(data: Path, folder: Path) -> str:
    settings = {
        "Data.train": pairs.written(folder / "train.jsonl", pairs.preferences(data, "valid")[:160]),
        "Data.eval": pairs.written(folder / "test.jsonl", pairs.preferences(data, "test")[:100]),
        "Training.batch_size": 8,
        "Training.eval_every": 10,
    }
    run("gin/recipes/smollm2_dpo.gin", folder / "run", settings)
    return "On ASSET's test pairs: " + "; ".join(
        f"step {line['step']}: reward accuracy {line['eval_reward_accuracy']:.2f}, "
        f"margin {line['eval_reward_margin']:.2f}, loss {line['eval_loss']:.3f}"
        for line in json_lines(folder / "run/metrics.jsonl")
        if "eval_loss" in line
    )


def main() -> None:
    jobs = {job.__name__: job for job in (embedding, distillation, preference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/verification.md describes")
    parser.add_argument("--jobs", nargs="+", default=list(jobs), choices=list(jobs))
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainer").setLevel(logging.INFO)
    for name in options.jobs:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}: {jobs[name](options.data, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
