"""The table and check.json. People attach that file to bug reports, so it holds no text or path of theirs."""

import contextlib
import importlib.metadata
import platform
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer.checking.layouts import Layout
from trainer.checking.procedure import DISAGREES, NOT_USED, PLANNED_ROW, Findings, Row
from trainer.checking.workload import LEARNING_RATE, STEPS, Workload
from trainer.jobs.job import Job
from trainer.monitoring import console
from trainer.runtime.devices import Runtime, visible_cards

FORMAT = 1
_DRIVER = Path("/proc/driver/nvidia/version")
_PACKAGES = re.compile(r"tf-trainer|tensorflow(-cpu|-tpu)?|keras|numpy|transformers|triton|libtpu|nvidia-.*")
_COLUMNS = {"loss": "Loss", "grad_norm": "Grad norm", "gradient": "Gradient", "update": "Update"}


def _find_versions() -> dict[str, str | None]:
    installed = {str(each.name).lower(): each.version for each in importlib.metadata.distributions()}
    packages = {name: installed[name] for name in sorted(installed) if _PACKAGES.fullmatch(name)}
    driver = None
    with contextlib.suppress(OSError):
        # The rest of the file names the machine on which the module was built.
        driver = re.search(r"\s(\d+\.\d+(\.\d+)?)\s", _DRIVER.read_text())
    return {
        "python": platform.python_version(),
        **packages,
        "nvidia_driver": driver[1] if driver else None,
        "built_for_cuda": tf.sysconfig.get_build_info().get("cuda_version"),
    }


def _describe_devices(runtime: Runtime) -> dict[str, Any]:
    return {
        "kind": runtime.kind,
        "name": runtime.device_name,
        "compute_capability": visible_cards()[0].capability / 10 if runtime.kind == "GPU" else None,
        "memory_bytes": runtime.memory_bytes,
        "replicas": runtime.replicas,
        "workers": runtime.workers,
        "strategy": runtime.name,
        "host": f"{platform.system()} {platform.machine()}",
    }


def _describe_job(job: Job, workload: Workload) -> dict[str, Any]:
    config = job.config
    return {
        "task": job.task.name if type(job.task).__module__.startswith("trainer.") else "custom",
        "family": "custom" if config.model.keras_model else job.source.config.model_type,
        "hidden_size": job.architecture.spec.body.block.hidden_size,
        "layers": [stack.layers for stack in job.architecture.spec.stacks],
        "batch_size": config.training.batch_size,
        "optimizer": config.optimizer.name,
        "lora_rank": job.lora.rank if job.lora else None,
        "checked": {
            "layers": workload.layers,
            "parameters": workload.parameters,
            "batch_size": workload.config.training.batch_size,
            "longest_example": workload.batch.examples.streams["tokens"]["longest"],
            "steps": STEPS,
            "learning_rate": LEARNING_RATE,
        },
    }


def build_report(
    job: Job, workload: Workload, planned: Layout, findings: Findings, runtime: Runtime
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "passed": findings.first_disagreement is None,
        "first_disagreement": findings.first_disagreement,
        "versions": _find_versions(),
        "devices": _describe_devices(runtime),
        "job": _describe_job(job, workload),
        "planned_layout": asdict(planned) | {"kernels": list(planned.kernels)},
        "layout": asdict(findings.layout) | {"kernels": list(findings.layout.kernels)},
        "first_step_seconds": findings.first_step_seconds,
        "step_seconds": findings.step_seconds,
        "rows": [asdict(row) for row in findings.rows.values()],
    }


def _title_row(row: Row, layout: Layout) -> str:
    settings = {
        "device": layout.device,
        "replicas": layout.replicas,
        "sharding": layout.sharding,
        "precision": layout.precision,
        "kernels": ", ".join(layout.kernels),
    }
    setting = None if row.result == NOT_USED else settings.get(row.name)
    return f"{row.name} ({setting})" if setting else row.name


def _format_errors(errors: dict[str, float | None] | None) -> list[str]:
    values = ((errors or {}).get(name) for name in _COLUMNS)
    return ["-" if value is None else f"{value:.1e}" for value in values]


def show_findings(findings: Findings) -> None:
    lines = [["", *_COLUMNS.values(), "Result"]]
    notes = []
    for row in findings.rows.values():
        lines.append([_title_row(row, findings.layout), *_format_errors(row.errors), row.result])
        if row.name == PLANNED_ROW and row.rounding:
            lines.append(["  rounding on a CPU", *_format_errors(row.rounding), ""])
        if row.tolerances and (row.name == PLANNED_ROW or row.result == DISAGREES):
            lines.append(["  tolerance", *_format_errors(row.tolerances), ""])
        if row.note:
            notes.append((row.name, row.note))
    console.show_table(lines)
    if notes:
        console.show_summary({f"{name}:": note for name, note in notes})
