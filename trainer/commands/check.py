"""--mode=check: whether these devices, in the job's layout, give the results of float32 on a CPU."""

import contextlib
import logging
import os
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainer import storage
from trainer.checking import report
from trainer.checking.chief import run_on_chief
from trainer.checking.layouts import plan_layout
from trainer.checking.procedure import Procedure
from trainer.checking.workload import STEPS, Workload, prepare_workload, scale_micro_batch
from trainer.checkpoints.store import CheckpointStore
from trainer.checkpoints.workers import Workers
from trainer.config import Config
from trainer.errors import TrainerError
from trainer.jobs.job import Job, training_job
from trainer.monitoring import console
from trainer.outputs.workspace import Workspace, workspace
from trainer.runtime.devices import Runtime
from trainer.storage.output_names import CHECK
from trainer.storage.scratch import PREFIX, scratch_folder
from trainer.training.revisions import pin_revisions

logger = logging.getLogger("trainer")


@contextlib.contextmanager
def _open_temporary_store(space: Workspace) -> Iterator[CheckpointStore]:
    """A store in the output folder, as a real resume uses, but apart from a training run's checkpoints."""
    with contextlib.ExitStack() as cleanup:

        def make_folder() -> str:
            if storage.is_remote(space.root):
                name = PREFIX + uuid.uuid4().hex
                cleanup.callback(storage.remove, space.path(name))
                return name
            return os.path.relpath(cleanup.enter_context(scratch_folder(space.local)), space.local)

        folder = space.path(run_on_chief(space.runtime, make_folder))
        yield CheckpointStore(folder, keep=1, workers=Workers(space.runtime.hosts))


def _show_overview(job: Job, workload: Workload, runtime: Runtime) -> None:
    kept = " + ".join(map(str, workload.layers))
    layers = " + ".join(str(stack.layers) for stack in job.architecture.spec.stacks)
    cut = "your Keras model, whole" if job.config.model.keras_model else f"{kept} of its {layers} layers"
    longest = workload.batch.examples.streams["tokens"]["longest"]
    batch = f"{workload.config.training.batch_size} of the job's {job.config.training.batch_size}"
    console.show_summary(
        {
            "Model": f"{job.source.name}, {cut}",
            "Devices": f"{runtime.replicas} x {runtime.device_name} ({runtime.name}), {runtime.precision}",
            "Steps": f"{STEPS}, on a batch of {batch}, with up to {longest} tokens an example",
        }
    )


def _check_devices(space: Workspace) -> dict[str, Any]:
    runtime = space.runtime
    pinned = pin_revisions(space, "check")
    with scratch_folder() as scratch, _open_temporary_store(space) as store:
        with space.sharing_user_errors():
            job, train, _ = training_job(pinned)
            workload = prepare_workload(job, train, runtime.replicas, scratch)
        planned = plan_layout(job, train, runtime)
        scaled = replace(planned, micro_batch_size=scale_micro_batch(job, train, workload, planned))
        _show_overview(job, workload, runtime)
        findings = Procedure(workload, scaled, runtime, store, scratch).run()
    report.show_findings(findings)
    if findings.step_seconds and findings.first_step_seconds:
        logger.info(
            "A step of this smaller job took %.3g s, and the first %.3g s.",
            findings.step_seconds,
            findings.first_step_seconds,
        )
    return report.build_report(job, workload, planned, findings, runtime)


def run(config: Config) -> dict[str, Any]:
    if not config.data.mixture:
        config.required("Data.train")
    with workspace(config, "check") as space:
        result = _check_devices(space)
        space.write(CHECK, result)
    # This is raised outside the workspace, or the other workers would take it for a lost peer.
    if not result["passed"]:
        raise TrainerError(
            f"The check failed, first at: {result['first_disagreement']}. "
            f"Attach {space.path(CHECK)} to a bug report."
        )
    logger.info("These devices give the reference's results. The figures are in %s", space.path(CHECK))
    return result
