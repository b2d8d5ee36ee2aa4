"""One training run: resumes it, trains it, saves its checkpoints and writes its results."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer import storage
from trainer.callbacks import RunInfo
from trainer.checkpoints.store import CheckpointStore
from trainer.config.loading import spelled, spelled_settings
from trainer.errors import Interrupted, TrainerError, UserError
from trainer.jobs import summary
from trainer.jobs.best_metric import require_direction, value_of
from trainer.jobs.identity import find_changes
from trainer.jobs.record import SCORED, RunRecord
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import read_json, read_lines
from trainer.outputs import results
from trainer.outputs.names import ADAPTER, JOB_FILE, METRICS, MODEL
from trainer.outputs.workspace import Workspace
from trainer.runtime.signals import stop_requests
from trainer.tasks.base import Scores
from trainer.training.callback_list import Listeners
from trainer.training.resume import resume
from trainer.training.setup import Surroundings, Trained, train
from trainer.training.state import Position

logger = logging.getLogger("trainer")


class Trainer:
    def __init__(self, space: Workspace, record: RunRecord, to_score: str, listeners: Listeners) -> None:
        self.listeners = listeners
        self.space = space
        self.identity = record.identity
        self.to_score = to_score  # the digest of the evaluation that this command asks for
        self.store = CheckpointStore(
            space.path("checkpoints"), space.config.checkpoints.keep, self._before_commit, self._is_this_job
        )
        self.job_file = read_json(space.local / JOB_FILE) if space.local else {}
        if self._is_this_job(self.job_file):  # A run that was killed before its first save keeps its id.
            record = dataclasses.replace(record, id=self.job_file["id"])
        self.record = record
        self._has_started = False  # a run that is tried again starts its callbacks once

    def _is_this_job(self, stored: dict[str, Any]) -> bool:
        return "identity" in stored and not find_changes(stored["identity"], self.identity)

    def _before_commit(self) -> None:
        # A checkpoint must never be ahead of the metrics that a resume would keep.
        if self.space.folder:
            self.space.folder.sync()

    def refuse_foreign_model(self) -> None:
        if not self.space.folder or self.store.steps() or not storage.list_files(self.space.path("model")):
            return
        if not (self._is_this_job(self.job_file) and storage.exists(self.space.path("model/config.json"))):
            folder = self.space.config.required("Run.output_dir")
            raise UserError(
                f"{folder} has a model/ that training would replace. Choose another Run.output_dir."
            )

    def has_scores(self) -> bool:
        """Whether a finished run's scores are of the evaluation data and settings that are given now."""
        if not self.to_score or self.job_file.get(SCORED) == self.to_score:
            return True
        if not self.store.steps():
            raise UserError(
                "This run has finished with other evaluation data or settings, and has no checkpoint left. "
                f"To score its model, use --mode=eval with Model.name={spelled(self.space.path(MODEL))}."
            )
        logger.info("This job has already finished. Its model is scored on the data that is given now.")
        return False

    def is_finished(self, session: Session) -> bool:
        # Both facts come from one file, since a kill may part the uploads of two.
        status = read_json(self.space.local / "status.json") if self.space.local else {}
        ended = (status.get("state"), status.get("total_steps")) == ("finished", session.total_steps)
        return ended and results.exports_are_whole(self.space)

    def _save(self, session: Session, position: Position) -> None:
        self.space.status.update(step=position.step)
        self.store.wait()  # before copying, or two copies of the state would be in memory
        arrays = session.state()
        if self.space.folder:
            record = position.record() | {"total_steps": session.total_steps} | self.record.to_json()
            self.store.save(position.step, arrays, record, pinned=position.best.step)
            if self.listeners.want_checkpoints:
                self.store.wait()
                self.listeners.tell("on_checkpoint", position.step, self.store.path(position.step))

    def _check(self) -> None:
        self.store.check()
        if self.space.folder:
            self.space.folder.check()

    @contextlib.contextmanager
    def _saves_completed(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self.store.wait()  # "stopped and saved" is only true if this does not raise
            self.listeners.raise_any_failure()
            raise
        except Exception:
            with contextlib.suppress(TrainerError):
                self.store.wait()
            raise
        self.store.wait()

    def _attempt(self, session: Session, stop: threading.Event, is_retry: bool) -> Trained:
        space = self.space
        position = resume(session, self.store, self.identity)
        space.begin()
        layout = summary.layout_status(space.runtime, session.plan)
        space.status.update(step=position.step, total_steps=session.total_steps, **layout)
        if not is_retry:
            space.status.update(resumed_from=position.step or None)
        space.write(JOB_FILE, self.record.to_json())
        if (metric := space.config.training.best_metric) and session.inference and not position.step:
            value_of(metric, session.inference.evaluate(batches=1).metrics)  # a misspelling fails now
            require_direction(session.task)
        if not self._has_started:
            self._has_started = True
            self.listeners.start(self._info(position.step, session.total_steps), stop, space.runtime)
        save = functools.partial(self._save, session)
        with self._saves_completed():
            return train(
                session, position, Surroundings(save, self._check, space.status, stop, self.listeners)
            )

    def _info(self, step: int, total_steps: int) -> RunInfo:
        space = self.space
        lines = read_lines(space.local / METRICS) if space.local else []
        return RunInfo(
            id=self.record.id,
            output_dir=space.config.required("Run.output_dir"),
            step=step,
            total_steps=total_steps,
            settings=spelled_settings(space.config),
            lines=[line for line in lines if line["step"] <= step],
        )

    def _final_scores(self, session: Session, trained: Trained, is_retry: bool) -> Scores | None:
        """Puts the weights to export in the model, and scores them."""
        step = trained.best.step or trained.last_step
        self.space.runtime.gather(np.zeros(1, np.int64))  # the chief's last save is committed
        if step != trained.last_step:
            logger.info("The best %s was at step %d.", session.config.training.best_metric, step)
        if step != trained.last_step or is_retry:
            session.take_chiefs_weights(self.store.load(step).arrays if self.space.folder else {})
        if step in trained.scores:
            return trained.scores[step]
        return session.inference.evaluate() if session.inference else None

    def train(self, session: Session) -> dict[str, Any]:
        overview = summary.of_training(session)
        console.show_summary(overview)
        with stop_requests() as stop:
            trained = session.retrying(functools.partial(self._attempt, session, stop))
            scores = session.retrying(functools.partial(self._final_scores, session, trained))
            exact = session.store.exact_weights()
            if self.space.folder:
                results.export_model(self.space, session, scores, exact)
                results.write_training_scores(self.space, scores)
                results.report(self.space, overview, trained.lines, scores)
                self.space.write(JOB_FILE, self.record.to_json() | {SCORED: self.to_score})
                logger.info(
                    "The model is in %s, and a report in %s", *map(self.space.path, ("model", "report.html"))
                )
                if session.model.tuning.lora:
                    logger.info("Its adapter alone is in %s", self.space.path(ADAPTER))
        return scores.metrics if scores else {}
