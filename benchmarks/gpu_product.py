"""The product's side of the GPU benchmark: prepares a case on the CPU, or times its step under TensorFlow."""

import argparse
import dataclasses
import json
import resource
import time
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.gpu_cases import CASES, STEPS, Case
from benchmarks.step_check import check_agreement


def settings_of(case: Case, folder: Path, data: Path | None) -> dict[str, Any]:
    if case.length:
        source = synthetic.full_rows(case.model, case.task, folder, case.batch_size, case.length)
    elif not case.file:
        train = synthetic.data(case.task, folder, STEPS * case.batch_size, 2, 14)
        source = {"Model.name": synthetic.model(case.model, folder), "Data.train": train}
    elif data:
        source = {"Model.name": case.model, "Data.train": str(data / case.file)}
    else:
        raise SystemExit(f"Name the folder that holds {case.file}.")
    return source | {
        "Run.task": case.task,
        "Model.random_weights": True,
        "Model.attention_dropout": case.attention_dropout,
        "Model.recompute": False,
        "Training.batch_size": case.batch_size,
        "Training.micro_batch_size": case.batch_size,
        "Training.steps": STEPS,
        "Hardware.strategy": "one_device",
        "Hardware.precision": "float16",
        "Hardware.xla": True,
        "Hardware.fused_attention": case.attention,
    }


def prepare(case: Case, folder: Path, data: Path | None) -> None:
    from benchmarks.replay_export import bindings, export, first_step, open_session

    folder.mkdir(parents=True, exist_ok=True)
    settings = settings_of(case, folder, data)
    expected, session = first_step(bindings(settings)), open_session(bindings(settings))
    session.adopt(dataclasses.replace(session.plan, fused_attention=case.attention != "off"))
    export(session, folder, STEPS, expected)
    steps = [
        [
            {"ids": each["tokens/ids"].tolist(), "label": int(each.get("examples/labels", 0))}
            for each in session.feeder.examples(step).one_by_one()
        ]
        for step in range(1, STEPS + 1)
    ]
    session.job.source.config.save_pretrained(folder / "peer")
    job = case._asdict() | {"attention_dropout": case.attention_dropout, "steps": steps}
    (folder / "job.json").write_text(json.dumps(job | {"settings": settings, "expected": expected}))


def run(case: Case, folder: Path) -> dict[str, Any]:
    from trainer.config import Hardware
    from trainer.runtime import environment

    environment.prepare(Hardware(fused_attention=case.attention))  # type: ignore[arg-type]
    import tensorflow as tf

    from benchmarks.replay_export import bindings, open_session, run_first_step
    from trainer.engine.step import with_flags

    job = json.loads((folder / "job.json").read_text())
    session = open_session(bindings(job["settings"]))
    if case.attention != "off" and not session.plan.fused_attention:
        raise SystemExit("This case is for fused attention, which cannot run here.")
    found = run_first_step(session)
    check_agreement(found, job["expected"], case.tolerance)
    on_gpu = session.runtime.kind == "GPU"
    for _ in range(2):  # the first pass compiles
        if on_gpu:
            tf.config.experimental.reset_memory_stats("GPU:0")  # forgets the autotuner's buffers
        started, examples = time.perf_counter(), 0
        for feeds, arrays, _ in session.calls(range(step, step + 1) for step in range(1, STEPS + 1)):
            figures = session.step(with_flags(arrays))
            examples += len(feeds[0].placement.examples)
        figures["grad_norm"].numpy()
        tf.test.experimental.sync_devices()
        speed = examples / (time.perf_counter() - started)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if on_gpu else resident
    return found | {"examples_per_second": speed, "peak_bytes": peak, "device": session.runtime.device_name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["prepare", "run"])
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    if options.action == "prepare":
        prepare(CASES[options.case], options.folder, options.data)
    else:
        print(json.dumps(run(CASES[options.case], options.folder)))


if __name__ == "__main__":
    main()
