"""Resuming a run. The chief reads the output folder, and all workers load the same checkpoint."""

import dataclasses
import logging
import uuid
from typing import Any

from trainer import storage
from trainer.checkpoints.format import DamagedCheckpoint
from trainer.checkpoints.loading import load_state
from trainer.checkpoints.reading import Checkpoint
from trainer.checkpoints.store import CheckpointStore
from trainer.config import Config
from trainer.errors import DifferentJob, UserError
from trainer.jobs import COMMITS
from trainer.jobs.identity import HOW_TO_START_AFRESH, refuse_changes
from trainer.jobs.record import RunRecord, new_schema, refuse_newer_format
from trainer.jobs.session import Session
from trainer.migrations import runs as run_migration
from trainer.monitoring.metrics_writer import read_json
from trainer.outputs.workspace import Workspace
from trainer.storage.checksums import digest
from trainer.storage.output_names import JOB_FILE
from trainer.training.loop import TrainerState

logger = logging.getLogger("trainer")


def _open_store(space: Workspace) -> CheckpointStore:
    return CheckpointStore(space.path("checkpoints"), space.config.checkpoints.keep)


def read_stored_run(space: Workspace) -> tuple[dict[str, Any], dict[str, str]]:
    """The record of the run in the output folder, if any, and its hub commits. Only the chief may call it."""
    assert space.local
    job_file = read_json(space.local / JOB_FILE)
    refuse_newer_format(job_file, space.root)
    # A finished run's checkpoints may have been deleted.
    has_model = storage.exists(space.path("model/config.json"))
    stored = _open_store(space).newest_record() or (job_file if has_model else {})
    refuse_newer_format(stored, space.root)
    if run_migration.is_outdated(stored):
        stored = run_migration.with_folder_facts(stored, space.local)
    return stored, (stored or job_file).get(COMMITS, {})


def load_or_create_record(space: Workspace, stored: dict[str, Any], config: Config) -> RunRecord:
    if not stored:
        return RunRecord(uuid.uuid4().hex, schema=new_schema())
    if not run_migration.is_outdated(stored):
        return RunRecord.from_json(stored)
    upgraded = run_migration.upgrade(stored, config)
    if space.local:
        run_migration.write_upgrade(upgraded, stored, _open_store(space), space.local)
    return upgraded.record


def agree_on_job(session: Session, identity: dict[str, Any]) -> None:
    """Raises UserError on every worker unless all were given the same job."""
    training = session.config.training
    plan = session.plan
    # Workers that differed in any of these would wait for each other in different collectives.
    shared = identity | {
        "the number of steps": session.total_steps,
        "Data.eval": session.evaluation.fingerprint if session.evaluation else None,
        "the layout": [plan.micro_batch_size, plan.packed, plan.shapes, plan.steps_per_call],
        "Hardware.sharding": plan.sharding,
        "the precision": session.runtime.precision,
        "Training.patience": training.patience,
        "logging and saving": [
            training.log_every,
            training.eval_every,
            session.config.checkpoints.every_steps,
        ],
    }
    workers = session.runtime.hosts.all_gather({name: digest(value) for name, value in shared.items()})
    names = dict.fromkeys(name for digests in workers for name in digests)
    differing = [name for name in names if len({digests.get(name) for digests in workers}) > 1]
    if differing:
        raise UserError(f"The workers differ in {', '.join(differing)}. Give all the same command and files.")


def _has_intact_best(store: CheckpointStore, checkpoint: Checkpoint) -> bool:
    best = checkpoint.record["best"]["step"]
    try:
        return best in (None, checkpoint.step) or store.load(best) is not None
    except DamagedCheckpoint as damage:
        logger.warning(
            "%s It was the best one at step %d, so the run goes back further.", damage, checkpoint.step
        )
        return False


def _refuse_other_job(session: Session, checkpoint: Checkpoint, identity: dict[str, Any]) -> None:
    step = checkpoint.step
    total = session.total_steps
    refuse_changes(checkpoint.record["identity"], identity, str(session.config.run.output_dir))
    if step > total:
        raise DifferentJob(
            f"The run has reached step {step}, past the {total} asked for. "
            f"Raise Training.steps or Training.epochs. {HOW_TO_START_AFRESH}"
        )
    best = TrainerState.from_json(checkpoint.record).best
    if checkpoint.record["total_steps"] != total and best.has_run_out_of(session.config.training.patience):
        raise UserError(
            f"The run stopped early at step {step}, after {best.evaluations_since} evaluations "
            "with no better score. To train on, also raise Training.patience or set it to None."
        )


def _load_newest(session: Session, store: CheckpointStore, identity: dict[str, Any]) -> Checkpoint | None:
    """A checkpoint's files are checked as they are loaded, so that they are read only once."""
    is_partly_loaded = False

    def load(checkpoint: Checkpoint) -> bool:
        nonlocal is_partly_loaded
        if not _has_intact_best(store, checkpoint):
            return False
        try:
            _refuse_other_job(session, checkpoint, identity)
        except UserError:
            store.verify(checkpoint)  # A damaged checkpoint is no reason to refuse the job.
            raise
        is_partly_loaded = True
        load_state(session.train_state, store, checkpoint)
        return True

    checkpoint = store.latest(load)
    if checkpoint is None and is_partly_loaded:
        session.reset()
    return checkpoint


def resume_from_checkpoint(
    session: Session, store: CheckpointStore, identity: dict[str, Any]
) -> TrainerState:
    """Loads the newest usable checkpoint, if there is one. Every worker must call it."""
    checkpoint = _load_newest(session, store, identity)
    if checkpoint is None:
        return TrainerState()
    state = TrainerState.from_json(checkpoint.record)
    total = session.total_steps
    if (before := checkpoint.record["total_steps"]) != total:
        logger.warning(
            "The run now has %d steps, not %d, so the learning-rate schedule changes.", total, before
        )
        state = dataclasses.replace(state, finished=False)  # More steps override a callback's finish.
    logger.info("Resuming after step %d.", checkpoint.step)
    return state
