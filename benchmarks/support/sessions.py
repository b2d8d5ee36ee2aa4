"""Jobs opened in this process, for benchmarks that need the step itself."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.runtime.environment import prepare

prepare()

import trainer  # noqa: E402
from benchmarks.support.step_check import MOST_OVERFLOWS  # noqa: E402
from trainer.jobs.connect import connect_job  # noqa: E402
from trainer.jobs.job import Job  # noqa: E402
from trainer.jobs.session import Session  # noqa: E402
from trainer.planning.kernels.check import KernelSupport  # noqa: E402
from trainer.planning.kernels.choice import choose_kernels  # noqa: E402


def bindings(settings: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in settings.items()]


def open_session(parameters: Sequence[str], files: Sequence[str] = ()) -> Session:
    job = Job(trainer.load_config(files, parameters), "train")
    return Session(job, connect_job(job.config, "train"), *job.datasets.for_training())


def use_kernels(session: Session, capability: int, without: Sequence[str] = ()) -> None:
    """Gives the session the kernels that a card of this capability would get, whether or not it is here."""
    choice = choose_kernels(session.config, session.model.spec, KernelSupport(capability))
    kernels = tuple(kernel for kernel in choice.kernels if kernel not in without)
    session.model.operations = dataclasses.replace(choice, kernels=kernels).operations()
    session.planner.kernels = kernels
    session.set_plan(session.planner.plan())


def first_step(session: Session) -> dict[str, float]:
    (prepared,) = session.calls([range(1, 2)])
    for _ in range(MOST_OVERFLOWS):
        (figures,) = session.runner(prepared.call).read_metrics()
        if np.isfinite(figures.update.grad_norm):
            break
    return {"loss": sum(figures.losses.values()), "grad_norm": figures.update.grad_norm}


def first_step_on_cpu(parameters: Sequence[str], files: Sequence[str] = ()) -> dict[str, float]:
    """Step 1's loss and gradient norm in float32. Layout changes neither, dropout included."""
    layout = {
        "Hardware.precision": "float32",
        "Hardware.xla": False,
        "Hardware.static_shapes": None,
        "Hardware.cpu_replicas": 1,
        "Hardware.memory_gb": 5,  # so that it can run beside other work
        "Training.micro_batch_size": None,
        "Training.steps_per_call": None,
    }
    return first_step(open_session([*parameters, *bindings(layout)], files))
