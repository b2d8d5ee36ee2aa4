"""One training run: resumes it, trains it, saves its checkpoints and writes its results."""

import contextlib
import dataclasses
import functools
import logging
import threading
from collections.abc import Iterator
from typing import Any

from trainer import storage
from trainer.callbacks import RunInfo
from trainer.checkpoints.loading import load_weights
from trainer.checkpoints.store import CheckpointStore
from trainer.checkpoints.workers import Workers
from trainer.config.loading import spelled, spelled_settings
from trainer.errors import Interrupted, UserError
from trainer.jobs import summary
from trainer.jobs.best_metric import Best, get_metric, require_direction
from trainer.jobs.identity import find_changes, prediction_digest
from trainer.jobs.record import EXPORTED, SCORED, RunRecord
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.monitoring.meter import Meter, peak_flops
from trainer.monitoring.metrics_writer import MetricsWriter, read_json, read_lines
from trainer.monitoring.profiling import Profiler
from trainer.outputs import results
from trainer.outputs.workspace import Workspace
from trainer.parallel.full_tensors import full_tensors
from trainer.planning.flops import FlopCounter
from trainer.reports.run import RunReport
from trainer.runtime.signals import stop_requests
from trainer.storage.output_names import ADAPTER, JOB_FILE, METRICS, MODEL, REPORT
from trainer.tasks.base import Scores
from trainer.training import gain, hooks
from trainer.training.callback_list import CallbackList
from trainer.training.loop import Hook, RequestPoll, TrainerState, run_loop
from trainer.training.resume import resume_from_checkpoint

logger = logging.getLogger("trainer")


@dataclasses.dataclass(frozen=True)
class TrainOutput:
    last_step: int
    best: Best
    scores: dict[int, Scores]  # the latest evaluation, by its step
    lines: list[dict[str, Any]]  # of metrics.jsonl


def check_best_metric(session: Session) -> None:
    """Makes a misspelt metric fail before any training. One batch is enough to give most scores."""
    metric = session.config.training.best_metric
    if not (metric and session.inference):
        return
    if metric not in session.inference.evaluate(batches=1).metrics:
        get_metric(metric, session.inference.evaluate().metrics)
    require_direction(session.task)


class Trainer:
    def __init__(
        self, space: Workspace, record: RunRecord, eval_digest: str, callbacks: CallbackList
    ) -> None:
        self.callbacks = callbacks
        self.space = space
        self.identity = record.identity
        self.eval_digest = eval_digest  # the digest of the evaluation that this command asks for
        self.store = CheckpointStore(
            space.path("checkpoints"),
            space.config.checkpoints.keep,
            self._sync_folder,
            self._is_this_job,
            Workers(space.runtime.hosts),
        )
        self.job_file = read_json(space.local / JOB_FILE) if space.local else {}
        self.start = gain.Start()
        if self._is_this_job(self.job_file):  # A run that was killed before its first save keeps its id.
            record = dataclasses.replace(record, id=self.job_file["id"])
            self.start = gain.Start.from_job_file(self.job_file)
        self.record = record
        self._has_started = False  # A retry after running out of memory must not start the callbacks again.

    def _is_this_job(self, stored: dict[str, Any]) -> bool:
        return "identity" in stored and not find_changes(stored["identity"], self.identity)

    @property
    def _comparable_start(self) -> gain.Start:
        """The starting scores do not compare with those of other evaluation data or settings."""
        return self.start if self.start.evaluation == self.eval_digest else gain.Start()

    def _sync_folder(self) -> None:
        # A checkpoint must never be ahead of the metrics that a resume would keep.
        if self.space.folder:
            self.space.folder.sync()

    def refuse_foreign_model(self) -> None:
        if not self.space.folder or self.store.steps() or not storage.list_files(self.space.path("model")):
            return
        if not (self._is_this_job(self.job_file) and storage.exists(self.space.path("model/config.json"))):
            raise UserError(
                f"{self.space.root} has a model/ that training would replace. Choose another Run.output_dir."
            )

    def has_scores(self) -> bool:
        """Whether a finished run's scores are of the evaluation data and settings that are given now."""
        if not self.eval_digest or self.job_file.get(SCORED) == self.eval_digest:
            return True
        if not self.store.steps():
            raise UserError(
                "This run has finished with other evaluation data or settings, and has no checkpoint left. "
                f"To score its model, use --mode=eval with Model.name={spelled(self.space.path(MODEL))}."
            )
        logger.info("This job has already finished. Its model is scored on the data that is given now.")
        return False

    def is_finished(self, session: Session) -> bool:
        # Both values come from one file, since a kill could fall between the uploads of two files.
        status = read_json(self.space.local / "status.json") if self.space.local else {}
        ended = (status.get("state"), status.get("total_steps")) == ("finished", session.total_steps)
        return (
            ended
            and results.exports_are_intact(self.space)
            and self._has_wanted_dtype()
            and self._has_wanted_settings()
        )

    def _has_wanted_settings(self) -> bool:
        """Whether the export remembers the threshold and the generation settings that are given now."""
        wanted = prediction_digest(self.space.config)
        if (
            self.eval_digest or self.job_file.get(EXPORTED, wanted) == wanted
        ):  # `has_scores` covers the first.
            return True
        if not self.store.steps():
            raise UserError(
                "This run has finished with other settings for predictions, and has no checkpoint left to "
                "export again. Put them back, and give the new ones when you predict."
            )
        logger.info("This job has already finished. Its model is exported again, with the new settings.")
        return False

    def _has_wanted_dtype(self) -> bool:
        written = results.read_model_dtype(self.space)
        wanted = self.space.config.export.dtype
        if written == wanted:
            return True
        if not self.store.steps():
            raise UserError(
                f"This run has finished with Export.dtype={spelled(written)}, and has no checkpoint left to "
                f"export in {wanted}. Put that setting back, and convert the model with transformers."
            )
        logger.info("This job has already finished. Its model is exported again, in %s.", wanted)
        return False

    def save_checkpoint(self, session: Session, state: TrainerState) -> None:
        """Every worker must call it. Each copies its shards off the devices, and a thread writes them."""
        self.space.status.update(step=state.step)
        self.store.wait()  # Otherwise two copies of the tensors would be in memory.
        record = state.to_json() | {"total_steps": session.total_steps} | self.record.to_json()
        self.store.save(state.step, session.train_state.sharded_state_dict(), record, state.best.step)
        if self.space.folder and self.callbacks.wants_checkpoints:
            self.store.wait()
            self.callbacks.call_event("on_checkpoint", state.step, self.store.path(state.step))

    def _check_background(self) -> None:
        self.store.check()
        if self.space.folder:
            self.space.folder.check()

    @contextlib.contextmanager
    def _completing_saves(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            self.store.wait()  # "stopped and saved" is only true if this does not raise
            self.callbacks.raise_any_failure()
            raise
        except Exception:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                self.store.wait()
            raise
        self.store.wait()

    def _resume_and_train(self, session: Session, stop: threading.Event, is_retry: bool) -> TrainOutput:
        space = self.space
        state = resume_from_checkpoint(session, self.store, self.identity)
        space.begin()
        layout = summary.layout_status(space.runtime, session.plan)
        space.status.update(step=state.step, total_steps=session.total_steps, **layout)
        if not is_retry:
            space.status.update(resumed_from=state.step or None)
        space.write(JOB_FILE, self.record.to_json() | self.start.to_json())
        if not state.step:
            check_best_metric(session)
            self.start = gain.score_start(session, self.eval_digest)
            space.write(JOB_FILE, self.record.to_json() | self.start.to_json())
        if not self._has_started:
            self._has_started = True
            self.callbacks.on_start(self._describe_run(state.step, session.total_steps), stop, space.runtime)
        with self._completing_saves():
            return self._run_loop(session, state, stop)

    def _run_loop(self, session: Session, start: TrainerState, stop: threading.Event) -> TrainOutput:
        config = session.config
        status = self.space.status
        writer = MetricsWriter(status.folder, start.step)
        if start.finished or start.best.has_run_out_of(config.training.patience):
            return TrainOutput(start.step, start.best, {}, writer.lines())

        meter = Meter(FlopCounter(session.model), peak_flops(session.runtime), start.window)
        poll = RequestPoll(session.runtime, stop, config.checkpoints.every_minutes)
        progress = console.Progress("Training", start.step, session.total_steps)
        evaluation = hooks.EvaluationHook(session, start.best) if session.inference else None
        in_order: list[Hook] = [
            hooks.ProgressHook(progress, self._check_background),
            *([evaluation] if evaluation else []),
            hooks.LoggingHook(writer, status, progress, period=config.training.log_every),
            self.callbacks,
            hooks.DivergenceHook(),
            hooks.CheckpointHook(
                self.save_checkpoint, start.best, poll, period=config.checkpoints.every_steps
            ),
            hooks.StopHook(),
        ]
        with progress, contextlib.closing(Profiler(config.run.profile_steps, status.folder)) as profiler:
            last_step = run_loop(session, start.step, in_order, poll, meter, profiler)
        return TrainOutput(last_step, start.best, evaluation.latest if evaluation else {}, writer.lines())

    def _describe_run(self, step: int, total_steps: int) -> RunInfo:
        space = self.space
        lines = read_lines(space.local / METRICS) if space.local else []
        return RunInfo(
            id=self.record.id,
            output_dir=space.root,
            step=step,
            total_steps=total_steps,
            settings=spelled_settings(space.config),
            lines=[line for line in lines if line["step"] <= step],
        )

    def _load_and_score_best(
        self, session: Session, output: TrainOutput, is_retry: bool
    ) -> tuple[Scores | None, list[dict[str, Any]]]:
        """Puts the weights to export in the model. Returns their scores, and their replies for the report."""
        step = output.best.step or output.last_step
        if step != output.last_step:
            logger.info("The best %s was at step %d.", session.config.training.best_metric, step)
        if step != output.last_step or is_retry:
            load_weights(session.train_state, self.store, self.store.open(step))
        if not session.inference:
            return None, []
        scores = output.scores[step] if step in output.scores else session.inference.evaluate()
        return scores, gain.compare_replies(session, self._comparable_start)

    def _write_results(
        self, session: Session, output: TrainOutput, scores: Scores | None, report: RunReport
    ) -> None:
        space = self.space
        metrics = scores.metrics if scores else {}
        results.write_training_scores(space, scores)
        if scores:
            results.write_scores(space, scores)
        console.show_gain(self._comparable_start.scores, metrics)
        report.notes += gain.warn_if_barely_learnt(session, self._comparable_start, metrics, output.lines)
        if session.rollouts and not scores:
            report.samples = session.rollouts.latest_samples
        results.write_report(space, report)
        digests = {SCORED: self.eval_digest, EXPORTED: prediction_digest(space.config)}
        space.write(JOB_FILE, self.record.to_json() | self.start.to_json() | digests)
        logger.info("The model is in %s, and a report in %s", space.path(MODEL), space.path(REPORT))
        if session.model.tuning.lora:
            logger.info("Its adapter alone is in %s", space.path(ADAPTER))

    def train(self, session: Session) -> dict[str, Any]:
        overview = summary.describe_training(session)
        console.show_summary(overview)
        with stop_requests() as stop:
            output = session.retry_on_oom(functools.partial(self._resume_and_train, session, stop))
            scores, replies = session.retry_on_oom(
                functools.partial(self._load_and_score_best, session, output)
            )
            with full_tensors(session.store) as full_tensor:
                if self.space.folder:
                    results.export_model(self.space, session, scores, full_tensor)
            if self.space.folder:
                report = results.describe_run(overview, scores)
                report = dataclasses.replace(
                    report, lines=output.lines, start=self._comparable_start.scores, replies=replies
                )
                self._write_results(session, output, scores, report)
        return scores.metrics if scores else {}
