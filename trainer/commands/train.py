"""--mode=train: starts or resumes a run, then exports its model, scores and report."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from trainer.callbacks import Callback
from trainer.config import Config
from trainer.errors import Interrupted, UserError
from trainer.jobs.identity import evaluation_digest, identity, refuse_changes
from trainer.jobs.job import training_job
from trainer.jobs.record import settled_schema
from trainer.jobs.session import Session
from trainer.outputs import results
from trainer.outputs.workspace import workspace
from trainer.training import revisions, stored_run
from trainer.training.callback_list import Listeners, callbacks_of
from trainer.training.resume import agree_on_job
from trainer.training.trainer import Trainer

logger = logging.getLogger("trainer")


def run(config: Config, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    listeners = Listeners(callbacks_of(config, callbacks))
    try:
        scores = _run(config, listeners)
    except (Interrupted, KeyboardInterrupt):
        listeners.end("failed" if listeners.failure else "preempted", {})
        raise
    except BaseException:
        listeners.end("failed", {})
        raise
    listeners.end("finished", scores)
    listeners.raise_any_failure()  # one that came too late to stop the run
    return scores


def _run(config: Config, listeners: Listeners) -> dict[str, Any]:
    training = config.training
    if not config.data.mixture:
        config.required("Data.train")
    if training.patience and not training.best_metric:
        raise UserError('Training.patience needs a score to watch. Set Training.best_metric, such as "loss".')
    if training.best_metric and not (config.data.eval or config.data.eval_share):
        raise UserError("Training.best_metric needs evaluation data. Set Data.eval or Data.eval_share.")
    with workspace(config, "train") as space:
        stored, recorded_commits = stored_run.read(space)
        pinned = revisions.pin(space, "train", recorded_commits)
        with space.together():
            record = stored_run.record_to_go_on_with(space, stored, pinned.config)
        with space.together():
            job, train_data, evaluation = training_job(record.apply_to(pinned.config), record.schema)
            current = identity(job, train_data, evaluation)
            if stored:
                refuse_changes(record.identity, current, config.required("Run.output_dir"))
            schema = settled_schema(job, train_data)
            record = dataclasses.replace(record, identity=current, schema=schema, commits=pinned.commits)
            trainer = Trainer(space, record, evaluation_digest(config, evaluation), listeners)
            trainer.refuse_foreign_model()
        session = Session(job, space.runtime, train_data, evaluation)
        agree_on_job(session, trainer.identity)
        with space.together():
            is_done = trainer.is_finished(session) and trainer.has_scores()
        if space.runtime.broadcast_json(is_done):
            logger.info("This job has already finished. Its model is in %s", space.path("model"))
            return results.training_scores(space) if evaluation else {}
        return trainer.train(session)
