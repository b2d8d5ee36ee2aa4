"""--mode=train: starts or resumes a run, then exports its model, scores and report."""

import dataclasses
import gc
import logging
from collections.abc import Sequence
from typing import Any

from trainer.callbacks import Callback
from trainer.config import Config
from trainer.data.split import DataSchema
from trainer.errors import DifferentJob, Interrupted, UserError
from trainer.hub.commits import with_commits
from trainer.hub.export import check_dtype
from trainer.jobs.identity import evaluation_digest, identity, refuse_changes
from trainer.jobs.job import training_job
from trainer.jobs.record import RunRecord, resolve_schema
from trainer.jobs.session import Session
from trainer.outputs import results
from trainer.outputs.overwrite import remove_run
from trainer.outputs.workspace import Workspace, workspace
from trainer.tasks.parts import get_part
from trainer.tasks.rollouts import Rollouts
from trainer.training.callback_list import CallbackList, build_callbacks
from trainer.training.resume import agree_on_job, load_or_create_record, read_stored_run
from trainer.training.revisions import agree_on_commits
from trainer.training.trainer import Trainer, check_best_metric

logger = logging.getLogger("trainer")


def run(config: Config, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    callback_list = CallbackList(build_callbacks(config, callbacks))
    try:
        scores = _train(config, callback_list)
    except BaseException as error:
        is_stopped = isinstance(error, Interrupted | KeyboardInterrupt) and not callback_list.failure
        callback_list.on_end("preempted" if is_stopped else "failed", {})
        raise
    callback_list.on_end("finished", scores)
    callback_list.raise_any_failure()  # A callback may have failed too late to stop the run.
    return scores


def _train(config: Config, callback_list: CallbackList) -> dict[str, Any]:
    training = config.training
    if not config.data.mixture:
        config.required("Data.train")
    if training.patience and not training.best_metric:
        raise UserError('Training.patience needs a score to watch. Set Training.best_metric, such as "loss".')
    if training.best_metric and not (config.data.eval or config.data.eval_share):
        raise UserError("Training.best_metric needs evaluation data. Set Data.eval or Data.eval_share.")
    with workspace(config, "train") as space:
        stored, recorded_commits = space.ask_chief(lambda: read_stored_run(space))
        try:
            return _resume_or_start(space, stored, recorded_commits, callback_list)
        except DifferentJob:
            if not config.run.overwrite:
                raise
        gc.collect()  # The refused attempt may have put a model on the devices.
        return _resume_or_start(space, {}, {}, callback_list, replaces_run=True)


def _refuse_other_data(config: Config, record: RunRecord) -> None:
    """The stored run's columns or classes do not fit. If the job reads well afresh, it is another one."""
    try:
        current = identity(*training_job(config, DataSchema(date=record.schema.date)))
    except UserError:
        return
    refuse_changes(record.identity, current, config.required("Run.output_dir"))


def _resume_or_start(
    space: Workspace,
    stored: dict[str, Any],
    recorded_commits: dict[str, str],
    callback_list: CallbackList,
    replaces_run: bool = False,
) -> dict[str, Any]:
    config = space.config
    commits = agree_on_commits(space, "train", recorded_commits)
    pinned = with_commits(config, commits)
    with space.sharing_user_errors():
        record = load_or_create_record(space, stored, pinned)
    with space.sharing_user_errors():
        try:
            job, train_data, evaluation = training_job(record.apply_to(pinned), record.schema)
        except UserError:
            if stored and config.run.overwrite:
                _refuse_other_data(record.apply_to(pinned), record)
            raise
        check_dtype(job.architecture.spec, config.export.dtype)
        current = identity(job, train_data, evaluation)
        if stored:
            refuse_changes(record.identity, current, space.root)
        schema = resolve_schema(job, train_data)
        record = dataclasses.replace(record, identity=current, schema=schema, commits=commits)
        trainer = Trainer(space, record, evaluation_digest(config, evaluation), callback_list)
        if not replaces_run:
            trainer.refuse_foreign_model()
    session = Session(job, space.runtime, train_data, evaluation)
    agree_on_job(session, trainer.identity)
    if replaces_run:  # This comes last, so that a job which cannot start removes nothing.
        session.retry_on_oom(lambda _: check_best_metric(session))
        space.ask_chief(lambda: remove_run(space, get_part(job.task, Rollouts).reward_models()))
        logger.info("%s held a different job, whose files have been removed (Run.overwrite).", space.root)
    elif space.ask_chief(lambda: trainer.is_finished(session) and trainer.has_scores()):
        logger.info("This job has already finished. Its model is in %s", space.path("model"))
        return results.read_training_scores(space) if evaluation else {}
    return trainer.train(session)
