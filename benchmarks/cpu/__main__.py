"""The product and PyTorch in turn on the same examples, on this CPU: python -m benchmarks.cpu DATA_FOLDER"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support import synthetic
from benchmarks.support.product import POOLED, checked_out, command, json_lines, measured, spread


class Case(NamedTuple):
    task: str
    model: str
    file: str
    batch_size: int
    warm_up: int
    timed: int
    peers: tuple[str, ...]


CASES = {
    "distilbert": Case(
        "classification",
        "distilbert/distilbert-base-uncased",
        "sst2/train.tsv",
        32,
        4,
        20,
        ("best", "defaults", "grouped"),
    ),
    # Blocks are all of one length, so there is nothing to group.
    "distilgpt2": Case(
        "causal_lm", "distilbert/distilgpt2", "wikitext2/wiki.valid.raw", 2, 1, 3, ("best", "defaults")
    ),
}


def settings_of(case: Case, data: Path) -> dict[str, Any]:
    return {
        "Run.task": case.task,
        "Model.name": case.model,
        "Data.train": str(data / case.file),
        "Training.batch_size": case.batch_size,
        "Training.steps": case.warm_up + case.timed,
        "Training.log_every": case.warm_up,
    }


def write_examples(case: Case, data: Path, path: Path) -> None:
    """The very examples of the product's steps, for the peer."""
    import trainer
    from trainer.runtime.environment import prepare

    prepare()
    from trainer.data.batching.order import Order
    from trainer.jobs.job import Job

    config = trainer.load_config([], [f"{name}={value!r}" for name, value in settings_of(case, data).items()])
    examples = Job(config, "train").datasets.dataset("train").examples
    order = Order(len(examples), case.batch_size, config.run.seed)
    steps = [
        [
            {"ids": each["tokens/ids"].tolist(), "label": int(each.get("examples/labels", 0))}
            for each in examples.take(order.examples(step)).one_by_one()
        ]
        for step in range(1, 51)
    ]
    chosen = {"steps": steps[: case.warm_up + case.timed], "pool": [each for step in steps for each in step]}
    path.write_text(json.dumps(case._asdict() | chosen))


def run_product(case: Case, data: Path, **environment: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        finished = measured(command(settings_of(case, data) | {"Run.output_dir": folder}), **environment)
        timed = json_lines(Path(folder, "metrics.jsonl"))[1:]
    names = ("examples_per_second", "real_token_share")
    return {name: statistics.harmonic_mean([line[name] for line in timed]) for name in names} | {
        "peak_gb": finished.peak_gb
    }


def run_peer(examples: Path, variant: str) -> dict[str, float]:
    pooled = POOLED if variant != "defaults" else {}
    finished = measured([sys.executable, "-m", "benchmarks.cpu.peer", str(examples), variant], **pooled)
    return json.loads(finished.lines[-1][1]) | {"peak_gb": finished.peak_gb}


def compare(case: Case, data: Path, rounds: int, peers: list[str], baseline: str | None) -> None:
    results: dict[str, list[dict[str, float]]] = {}
    with tempfile.TemporaryDirectory() as folder:
        examples = Path(folder, "examples.json")
        # In a process of its own, since a child's peak memory starts from its parent's.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_examples, (case, data, examples))
        earlier = checked_out(baseline, Path(folder)) if baseline else None
        for _ in range(rounds):
            results.setdefault("trainer", []).append(run_product(case, data))
            if earlier:
                results.setdefault(f"trainer, {baseline}", []).append(run_product(case, data, **earlier))
            for variant in (each for each in case.peers if each in peers):
                results.setdefault(f"PyTorch, {variant}", []).append(run_peer(examples, variant))
    print(f"{case.model} on {case.file}, batch {case.batch_size}: median (range) of {rounds} rounds")
    for name, runs in results.items():
        line = f"  {name:18} {spread([run['examples_per_second'] for run in runs])} examples/s"
        line += (
            f", {runs[0]['real_token_share']:.0%} real tokens, peak "
            f"{spread([run['peak_gb'] for run in runs])} GB"
        )
        for figure, title in (("examples_per_second", "speed"), ("peak_gb", "memory")) * (name != "trainer"):
            ratios = [
                ours[figure] / theirs[figure] for ours, theirs in zip(results["trainer"], runs, strict=True)
            ]
            line += f"; our {title} {spread(ratios)}x"
        print(line, flush=True)


def first_step(rounds: int) -> None:
    seconds = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"Run.output_dir": f"{folder}/run", "Training.log_every": 1, "Training.steps": 1}
            finished = measured(command(settings, "--gin_file=gin/quickstart.gin"), TRAINER_CACHE=folder)
            seconds.append(finished.first("step 1/"))
    print(f"The quick start's first step ends after {spread(seconds)} s, with an empty token cache")


def replicas_start(rounds: int) -> None:
    seconds: dict[int, list[float]] = {1: [], 8: []}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        job = synthetic.full_rows("narrow-bert", "classification", root, rows=8, length=16)
        job |= {"Training.micro_batch_size": None, "Training.log_every": 1, "Training.steps": 1}
        for number in range(rounds):
            for replicas, times in seconds.items():
                layout = {"Hardware.cpu_replicas": replicas, "Run.output_dir": f"{root}/{number}-{replicas}"}
                times.append(measured(command(job | layout)).first("step 1/"))
    ratios = [eight / one for one, eight in zip(seconds[1], seconds[8], strict=True)]
    print(
        f"A narrow 12-layer BERT's first step ends after {spread(seconds[1])} s on one replica, "
        f"and {spread(seconds[8])} s on eight: {spread(ratios)}x"
    )


def depth_start(rounds: int) -> None:
    seconds: dict[str, list[float]] = {"narrow-bert-2": [], "narrow-bert-32": []}
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for number in range(rounds):
            for model, times in seconds.items():
                job = synthetic.full_rows(model, "classification", root, rows=8, length=16)
                job |= {
                    "Training.log_every": 1,
                    "Training.steps": 1,
                    "Run.output_dir": f"{root}/{number}-{model}",
                }
                times.append(measured(command(job)).first("step 1/"))
    shallow, deep = seconds.values()
    ratios = [one / other for one, other in zip(deep, shallow, strict=True)]
    print(
        f"A narrow BERT's first step ends after {spread(shallow)} s with 2 layers, "
        f"and {spread(deep)} s with 32: {spread(ratios)}x"
    )


def main() -> None:
    starts = {"start": first_step, "replicas": replicas_start, "depth": depth_start}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds sst2/train.tsv and wikitext2/wiki.valid.raw")
    parser.add_argument("--cases", nargs="+", default=[*CASES, *starts], choices=[*CASES, *starts])
    parser.add_argument("--peers", nargs="*", default=["best", "defaults", "grouped"])
    parser.add_argument("--baseline", help="a commit of this repository, to be timed in the same rounds")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.cases:
        if name in starts:
            starts[name](options.rounds)
        else:
            compare(CASES[name], options.data, options.rounds, options.peers, options.baseline)


if __name__ == "__main__":
    # A spawned process cannot find the functions of a package's __main__ except under its full name.
    importlib.import_module("benchmarks.cpu.__main__").main()
