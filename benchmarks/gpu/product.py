"""The product's side of the GPU benchmark: prepares a case on the CPU, or times its step under TensorFlow."""

import argparse
import dataclasses
import json
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.gpu.cases import CASES, Case
from benchmarks.gpu.job import read_job, write_job
from benchmarks.support import synthetic
from benchmarks.support.step_check import check_agreement
from benchmarks.support.top_kernels import PROFILED_STEPS, Event, top_kernels


def settings_of(case: Case, scratch: Path, data: str | None) -> dict[str, Any]:
    """Synthetic models and texts are written into `scratch`."""
    if case.length:
        source = synthetic.full_rows(case.model, case.task, scratch, case.batch_size, case.length)
    elif not case.file:
        train = synthetic.data(case.task, scratch, case.steps * case.batch_size, 2, 14)
        source = {"Model.name": synthetic.model(case.model, scratch), "Data.train": train}
    elif data:
        source = {"Model.name": case.model, "Data.train": str(Path(data, case.file))}
    else:
        raise SystemExit(f"Name the folder that holds {case.file}.")
    return source | {
        "Run.task": case.task,
        "Model.random_weights": True,
        "Model.recompute": case.is_large,
        "Model.lora_rank": case.lora_rank,
        "Model.quantization": case.quantization,
        "Training.batch_size": case.batch_size,
        "Training.micro_batch_size": case.batch_size,
        "Training.steps": case.steps,
        "Hardware.strategy": "one_device",
        "Hardware.precision": case.precision,
        "Hardware.xla": True,
    }


def prepare(case: Case, folder: Path, scratch: Path, data: str | None, capability: int) -> None:
    from benchmarks.replay.export import export
    from benchmarks.support import sessions
    from trainer.hub.weights import StartingWeights

    parameters = sessions.bindings(settings_of(case, scratch, data))
    expected = {} if case.is_large else sessions.first_step_on_cpu(parameters)
    with mock.patch.object(StartingWeights, "load"):  # The replay draws the weights itself.
        session = sessions.open_session(parameters)
    sessions.use_kernels(session, capability, case.without)
    export(session, folder, case.steps, expected)
    steps = [
        [
            {"ids": each["tokens/ids"].tolist(), "label": int(each.get("examples/labels", 0))}
            for each in session.loader.examples(step).one_by_one()
        ]
        for step in range(1, case.steps + 1)
    ]
    session.job.source.config.save_pretrained(folder / "peer")
    write_job(folder, dataclasses.asdict(case) | {"steps": steps, "data": data, "expected": expected})


def examples_per_second(session: Any, steps: int) -> float:
    import tensorflow as tf

    started = time.perf_counter()
    examples = 0
    for feeds, call, _ in session.calls(range(step, step + 1) for step in range(1, steps + 1)):
        queued = session.runner(call)
        examples += len(feeds[0].placement.examples)
    queued.read_metrics()
    tf.test.experimental.sync_devices()
    return examples / (time.perf_counter() - started)


def profiled(session: Any, folder: Path) -> Iterator[Event]:
    import tensorflow as tf
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    with tf.profiler.experimental.Profile(str(folder)):
        examples_per_second(session, PROFILED_STEPS)
    for plane in xplane_pb2.XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes()).planes:
        for line in plane.lines:
            for event in line.events:
                name = plane.event_metadata[event.metadata_id].name
                stats = [plane.stat_metadata[stat.metadata_id].name for stat in event.stats]
                yield Event(plane.name, line.name, name, event.duration_ps / 1000, "hlo_op" in stats)


def run(case: Case, folder: Path, scratch: Path, compile_only: bool) -> None:
    from trainer.config import Hardware
    from trainer.runtime import environment

    environment.prepare(Hardware(compilation_cache=True))  # before TensorFlow is imported
    import tensorflow as tf

    from benchmarks.support import sessions

    job = read_job(folder)
    session = sessions.open_session(sessions.bindings(settings_of(case, scratch, job["data"])))
    choice = session.kernel_choice
    if choice.plain.keys() - set(case.without):
        raise SystemExit(f"This case is for our kernels, but the job took {choice.describe()}.")
    sessions.use_kernels(session, choice.capability, case.without)
    found = sessions.first_step(session)
    check_agreement(found, job["expected"])
    examples_per_second(session, case.steps)  # compiles each shape
    if session.model.operations.kernels != session.plan.kernels:
        raise SystemExit("This case is for our kernels, but one of them could not serve it.")
    if compile_only:
        return
    on_gpu = session.runtime.kind == "GPU"
    if on_gpu:
        tf.config.experimental.reset_memory_stats("GPU:0")  # forgets the autotuner's buffers
    found["examples_per_second"] = examples_per_second(session, case.steps)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    found["peak_bytes"] = tf.config.experimental.get_memory_info("GPU:0")["peak"] if on_gpu else resident
    kernels = top_kernels(profiled(session, scratch / "profile"), PROFILED_STEPS)
    print(json.dumps(found | {"device": session.runtime.device_name, "kernels": kernels}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "run"])
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data")
    parser.add_argument("--capability", type=int, default=90)
    parser.add_argument("--compile-only", action="store_true")
    options = parser.parse_args()
    case = CASES[options.case]
    with tempfile.TemporaryDirectory() as scratch:
        if options.action == "prepare":
            prepare(case, options.folder, Path(scratch), options.data, options.capability)
        else:
            run(case, options.folder, Path(scratch), options.compile_only)


if __name__ == "__main__":
    main()
