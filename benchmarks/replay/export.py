"""Writes a job's own step as StableHLO with its inputs, for benchmarks.replay to run without TensorFlow.

python -m benchmarks.replay.export FOLDER --gin_file=... --gin_param=...
"""

import argparse
import dataclasses
import json
import lzma
import re
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support import sessions  # before TensorFlow, whose environment it prepares

# isort: split
import tensorflow as tf

from benchmarks.replay.folder import INPUTS, MANIFEST, PROGRAM_SUFFIX
from trainer.engine.packed import Field, pack
from trainer.engine.step import StepMetrics
from trainer.jobs.session import Session
from trainer.models.batch import Batch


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
        self.session = session
        self.folder = folder
        self.flats = {f"weights/{flat.name}": flat for flat in session.store.flats}
        self.variables = {name: session.store.variables[flat] for name, flat in self.flats.items()}
        self.variables |= {"loss_scale/scale": session.optimizer.loss_scale.scale} | session.optimizer.state
        self.programs: dict[str, dict[str, list[str]]] = {}
        self.program_names: dict[tuple[Field, ...], str] = {}
        self.columns: dict[str, Any] = {}  # where a step's figures are in its row
        self.steps: list[dict[str, Any]] = []
        self.inputs: dict[str, Any] = {}

    def add_program(self, name: str, function: Any, argument: Any, inputs: list[str]) -> None:
        concrete = function.get_concrete_function(argument)
        text, aliases = portable(function.experimental_get_compiler_ir(argument)(stage="stablehlo"))
        (self.folder / f"{name}{PROGRAM_SUFFIX}").write_bytes(lzma.compress(text.encode()))
        known = {id(variable.handle): path for path, variable in self.variables.items()}
        arguments = inputs + [known[id(handle)] for handle in concrete.captured_inputs]
        outputs = [f"output-{index}" for index in range(len(concrete.outputs))]
        updated = [arguments[aliases[index]] for index in sorted(aliases)]
        self.programs[name] = {"arguments": arguments, "results": outputs + updated}

    def add_step(self, step: int) -> None:
        session = self.session
        feed = session.loader.load_batch(step)
        if not session.plan.xla or session.runtime.replicas > 1 or feed.placement.used_micro_batches > 1:
            raise SystemExit("A replay needs Hardware.xla=True, one replica and one micro-batch a step.")
        packed = pack(session.make_step(feed).fields(), 2, static=True).row(np.s_[0, :1])

        def single_program(words: tf.Tensor) -> tf.Tensor:
            return session.train_step.single_program(dataclasses.replace(packed, buffer=words))

        if packed.fields not in self.program_names:
            rows, length = feed.arrays["tokens/ids"].shape[2:]
            name = f"step-{len(self.programs) + 1}-{rows}x{length}"
            function = tf.function(single_program, jit_compile=True, autograph=False)
            self.add_program(name, function, tf.constant(packed.buffer), ["batch"])
            self.program_names[packed.fields] = name
        terms = list(feed.weights)
        places = StepMetrics.from_row(terms, range(StepMetrics.row_length(terms)))
        self.columns = {"losses": list(places.losses.values()), "grad_norm": places.update.grad_norm}
        self.inputs[str(step)] = packed.buffer
        examples = len(feed.placement.examples)
        self.steps.append({"step": step, "program": self.program_names[packed.fields], "examples": examples})

    def add_evaluation(self) -> None:
        """Scoring, and generation where the task has it."""
        inference = self.session.inference
        assert inference
        batch = {
            name: tf.constant(array[0, 0]) for name, array in inference.loader.load_batch(1).arrays.items()
        }
        function = tf.function(
            lambda fields: inference.infer(Batch(fields)), jit_compile=True, autograph=False
        )
        self.add_program("evaluation", function, batch, sorted(batch))

    def described(self, name: str) -> dict[str, Any]:
        """A variable before step 1. Moments start at zero, and scalars at their present value."""
        variable = self.variables[name]
        record: dict[str, Any] = {"shape": list(variable.shape), "dtype": variable.dtype.name, "weights": []}
        if flat := self.flats.get(name):
            parameters = [self.session.model.parameters[each.path] for each in flat.parameters]
            record["weights"] = [
                {"path": each.path, "offset": offset, "size": each.size, "mean": each.mean, "std": each.std}
                for each, offset in zip(parameters, flat.offsets, strict=True)
            ]
        return record | {"fill": 0.0 if variable.shape.rank else float(variable)}

    def save(self, expected: dict[str, float] | None) -> None:
        np.savez_compressed(self.folder / INPUTS, **self.inputs)
        manifest = {
            "programs": self.programs,
            "steps": self.steps,
            "columns": self.columns,
            "variables": {name: self.described(name) for name in self.variables},
            "seed": self.session.config.run.seed,
            "expected": expected,
            "plan": dataclasses.asdict(self.session.plan),
        }
        (self.folder / MANIFEST).write_text(json.dumps(manifest))


def export(session: Session, folder: Path, steps: int = 1, expected: dict[str, float] | None = None) -> None:
    """With no figures to expect, the programs can be compiled but not timed."""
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
    parser.add_argument("--capability", type=int, help="puts in our kernels: 80 for an A100, 90 for an H100")
    options = parser.parse_args()
    parameters = [f"Training.steps={options.steps}", *options.gin_param]
    parameters += ["Hardware.xla=True", "Model.random_weights=True"]
    expected = sessions.first_step_on_cpu(parameters, options.gin_file)
    session = sessions.open_session(parameters, options.gin_file)
    if options.capability:
        sessions.use_kernels(session, options.capability)
    export(session, options.folder, options.steps, expected)


if __name__ == "__main__":
    main()
