"""Where a run starts. The chief chooses, and every worker loads the same checkpoint."""

import dataclasses
import logging
from typing import Any

import numpy as np

from trainer.checkpoints.store import Checkpoint, CheckpointStore, DamagedCheckpoint
from trainer.data.cache import digest
from trainer.errors import UserError
from trainer.jobs.identity import refuse_changes
from trainer.jobs.session import Session
from trainer.training.state import Position

logger = logging.getLogger("trainer")


def agree_on_job(session: Session, identity: dict[str, Any]) -> None:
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
    digests = [digest(value) for value in shared.values()]
    counts = session.runtime.gather(np.array([len(digests)], np.int64))
    own = np.resize([int(each[:15], 16) for each in digests], counts.max()).astype(np.int64)
    differing = [
        name
        for name, column in zip(shared, session.runtime.gather(own).T, strict=False)
        if len(set(column)) > 1
    ]
    if differing:
        raise UserError(f"The workers differ in {', '.join(differing)}. Give all the same command and files.")


def _best_is_whole(store: CheckpointStore, checkpoint: Checkpoint) -> bool:
    best = checkpoint.record["best"]["step"]
    try:
        return best in (None, checkpoint.step) or store.load(best) is not None
    except DamagedCheckpoint as damage:
        logger.warning(
            "%s It was the best one at step %d, so the run goes back further.", damage, checkpoint.step
        )
        return False


def resume(session: Session, store: CheckpointStore, identity: dict[str, Any]) -> Position:
    runtime = session.runtime
    total = session.total_steps
    checkpoint = store.latest(lambda found: _best_is_whole(store, found)) if runtime.is_chief else None
    step = int(runtime.gather(np.array([checkpoint.step if checkpoint else 0], np.int64))[0, 0])
    if not step:
        return Position()
    try:
        checkpoint = checkpoint or store.load(step)
    except DamagedCheckpoint:
        checkpoint = None
    if not runtime.gather(np.array([checkpoint is not None], np.int64)).all() or checkpoint is None:
        raise UserError(
            f"Not every worker can read step-{step} in {store.folder}. "
            "Put Run.output_dir on gs:// or a shared disk."
        )
    refuse_changes(checkpoint.record["identity"], identity, str(session.config.run.output_dir))
    if step > total:
        raise UserError(
            f"The run has reached step {step}, past the {total} asked for. "
            "Raise Training.steps or Training.epochs."
        )
    position = Position.of(checkpoint.record)
    if (before := checkpoint.record["total_steps"]) != total:
        if position.best.is_out_of(session.config.training.patience):
            raise UserError(
                f"The run stopped early at step {step}, after {position.best.evaluations_since} evaluations "
                "with no better score. To train on, also raise Training.patience or set it to None."
            )
        logger.warning(
            "The run now has %d steps, not %d, so the learning-rate schedule changes.", total, before
        )
        position = dataclasses.replace(position, finished=False)  # whoever asks for more steps wants them
    session.restore(checkpoint.arrays)
    logger.info("Resuming after step %d.", step)
    return position
