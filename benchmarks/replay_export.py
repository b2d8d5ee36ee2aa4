"""Writes a job's own step as StableHLO with its inputs, for benchmarks.replay to run without TensorFlow.

python -m benchmarks.replay_export FOLDER --gin_file=... --gin_param=...
"""

import argparse
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.runtime.environment import prepare

prepare()

import tensorflow as tf  # noqa: E402

import trainer  # noqa: E402
from benchmarks.step_check import MOST_OVERFLOWS  # noqa: E402
from trainer.engine import compiler  # noqa: E402
from trainer.engine.job import Job  # noqa: E402
from trainer.engine.session import Session  # noqa: E402
from trainer.engine.step import with_flags  # noqa: E402
from trainer.runtime.devices import connect  # noqa: E402


def bindings(settings: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in settings.items()]


def open_session(parameters: Sequence[str], files: Sequence[str] = ()) -> Session:
    job = Job(trainer.load_config(files, parameters), "train")
    return Session(job, connect(job.config.hardware), *job.files.for_training())


def first_step(parameters: Sequence[str], files: Sequence[str] = ()) -> dict[str, float]:
    """Step 1's loss and gradient norm on the CPU in float32. Layout changes neither, dropout included."""
    layout = {
        "precision": "float32",
        "xla": False,
        "static_shapes": None,
        "cpu_replicas": 1,
        "memory_gb": None,
    }
    settings = {f"Hardware.{name}": value for name, value in layout.items()}
    settings |= {"Training.micro_batch_size": None, "Training.steps_per_call": None}
    return run_first_step(open_session([*parameters, *bindings(settings)], files))


def run_first_step(session: Session) -> dict[str, float]:
    ((_, arrays, _),) = session.calls([range(1, 2)])
    for _ in range(MOST_OVERFLOWS):
        figures = {name: float(value[0]) for name, value in session.step(with_flags(arrays)).items()}
        if np.isfinite(figures["grad_norm"]):
            break
    loss = sum(value for name, value in figures.items() if name.startswith("losses/"))
    return {"loss": loss, "grad_norm": figures["grad_norm"]}


def portable(text: str) -> tuple[str, dict[int, int]]:
    """TensorFlow's module as plain StableHLO, and the argument that each aliased result overwrites."""
    listed = re.search(r"mhlo\.input_output_alias = \[(|\{.*?\})\](, )?", text)
    pairs = re.findall(
        r"parameter_number = (\d+).*?output_index = array<i64: (\d+)>", listed[1] if listed else ""
    )
    text = text.replace(listed[0], "") if listed else text
    head, main, rest = re.split(r"(func\.func (?:public )?@main\(.*)", text, maxsplit=1)
    for argument, result in pairs:
        alias = f"tf.aliasing_output = {result} : i32"
        main = re.sub(
            rf"(%arg{argument}: tensor<[^>]*>)( \{{)?",
            lambda found, alias=alias: f"{found[1]} {{{alias}{', ' if found[2] else '}'}",  # type: ignore[misc]
            main,
            count=1,
        )
    copy = r'"?mhlo\.copy"?[ (](%[\w#]+).*? : \(?(tensor<[^>]*>)(\) -> tensor<[^>]*>)?'
    text = re.sub(copy, r"stablehlo.reshape \1 : (\2) -> \2", head + main + rest)
    return text, {int(result): int(argument) for argument, result in pairs}


class Export:
    """A folder of programs. Arguments and results are named, so that a replay can wire them together."""

    def __init__(self, session: Session, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.session, self.folder = session, folder
        scale = session.updater.loss_scale
        self.variables = {f"weights/{path}": each.variable for path, each in session.model.parameters.items()}
        self.variables |= {"loss_scale/scale": scale.scale} | session.updater.state
        self.programs: dict[str, dict[str, list[str]]] = {}
        self.steps: list[dict[str, Any]] = []
        self.arrays: dict[str, np.ndarray] = {}

    def add_program(self, name: str, function: Any, arguments: tuple[Any, ...], inputs: list[str]) -> None:
        concrete = function.get_concrete_function(*arguments)
        text, aliases = portable(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))
        (self.folder / f"{name}.mlir").write_text(text)
        known = {id(variable.handle): path for path, variable in self.variables.items()}
        inputs = inputs + [known[id(handle)] for handle in concrete.captured_inputs]
        outputs = concrete.structured_outputs
        gradients, named = outputs if isinstance(outputs, tuple) else ([], outputs)
        results = [f"gradients/{index}" for index in range(len(gradients))] + sorted(named)
        results += [inputs[aliases[index]] for index in sorted(aliases)]
        self.programs[name] = {"arguments": inputs, "results": results}

    def add_step(self, step: int) -> None:
        feed = self.session.feeder.feed(step)
        programs, batches = compiler.programs(self.session, feed), compiler.micro_batches(self.session, feed)
        name = "gradients-" + "x".join(map(str, batches[0]["tokens/ids"].shape))
        name += f"x{batches[0]['targets/ids'].shape[1]}" if "targets/ids" in batches[0] else ""
        if name not in self.programs:
            self.add_program(name, *programs["gradients"], sorted(batches[0]))
        if "update" not in self.programs:
            gradients = [f"gradients/{index}" for index in range(len(self.session.updater.weights))]
            self.add_program("update", *programs["update"], [*gradients, "step/learning_rate"])
        for index, batch in enumerate(batches):
            self.arrays |= {f"{step}/{index}/{field}": value.numpy() for field, value in batch.items()}
        examples = len(feed.placement.examples)
        self.steps.append(
            {"step": step, "program": name, "micro_batches": len(batches), "examples": examples}
        )

    def add_evaluation(self) -> None:
        """Scoring, and generation where the task has it."""
        inference = self.session.inference
        assert inference
        batch = {name: tf.constant(array[0, 0]) for name, array in inference.feeder.feed(1).arrays.items()}
        function = tf.function(inference.outputs_of, jit_compile=True, autograph=False)
        self.add_program("evaluation", function, (batch,), sorted(batch))

    def save(self, expected: dict[str, float] | None = None) -> None:
        """With no figures to expect, the programs can be compiled but not run."""
        shapes = {name: [list(each.shape), each.dtype.name] for name, each in self.variables.items()}
        if expected:
            for name, variable in self.variables.items():
                if (value := variable.numpy()).any():  # moments start at zero
                    self.arrays[name] = value.astype(np.float32) if variable.dtype.size == 2 else value
            np.savez(self.folder / "arrays.npz", **self.arrays)  # type: ignore[arg-type]
        manifest = {"programs": self.programs, "steps": self.steps, "variables": shapes, "expected": expected}
        manifest["plan"] = dataclasses.asdict(self.session.plan)
        (self.folder / "manifest.json").write_text(json.dumps(manifest))


def export(session: Session, folder: Path, steps: int = 1, expected: dict[str, float] | None = None) -> None:
    if session.plan.shapes == "exact" or session.plan.replicas > 1:
        raise SystemExit("A replay needs Hardware.xla=True and one replica.")
    exported = Export(session, folder)
    for step in range(1, steps + 1):
        exported.add_step(step)
    if session.inference:
        exported.add_evaluation()
    exported.save(expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gin_file", action="append", default=[])
    parser.add_argument("--gin_param", action="append", default=[])
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    parameters = ["Hardware.xla=True", f"Training.steps={options.steps}", *options.gin_param]
    expected = first_step(parameters, options.gin_file)
    export(open_session(parameters, options.gin_file), options.folder, options.steps, expected)


if __name__ == "__main__":
    main()
