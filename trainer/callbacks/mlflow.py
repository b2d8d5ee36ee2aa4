"""Logs a job to MLflow, as one run however often it is resumed. MLflow's failures never end the job."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from typing import Any

from trainer.callbacks import Callback, RunInfo
from trainer.errors import UserError
from trainer.redaction import mask_message

logger = logging.getLogger("trainer")

RUN_TAG = "trainer.run_id"
_STATUS = {"finished": "FINISHED", "preempted": "KILLED", "failed": "FAILED"}
_LONGEST_NAME = 250
# A failed try is followed by a pause this many times as long, so an outage costs little training time.
_PAUSE_FACTOR = 20


def _to_mlflow_name(name: str) -> str:
    """MLflow allows few characters in a name, and only one that is also a plain relative path."""
    allowed = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
    parts = [part.lstrip(".") or "_" for part in allowed[:_LONGEST_NAME].split("/")]
    return "/".join(parts)[:_LONGEST_NAME]


class MLflow(Callback):
    """With no arguments, MLflow's own settings apply, such as MLFLOW_TRACKING_URI."""

    def __init__(
        self, tracking_uri: str | None = None, experiment: str | None = None, run_name: str | None = None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when it is imported
        # Its own default holds training up for minutes at each request to a server that is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        try:
            import mlflow
        except ImportError as error:
            raise UserError(
                "The MLflow callback needs that library: pip install 'tf-trainer[mlflow]'."
            ) from error
        self._mlflow: Any = mlflow
        self.tracking_uri = tracking_uri
        named = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self.experiment = named or "tf-trainer"
        self._experiment_id = None if named else os.environ.get("MLFLOW_EXPERIMENT_ID")
        self.run_name = run_name
        self.run_id: str | None = None  # the id of the run in MLflow

    def on_start(self, run: RunInfo) -> None:
        self.run_id = None
        self._run = run
        self._lines = list(run.lines)  # All are kept, since a run that was deleted there starts anew.
        self._sent = 0
        self._last_step = 0
        self._retry_at: float | None = None  # set while MLflow is failing
        with self._surviving_failure():
            self._send_lines()

    def on_log(self, line: dict[str, Any]) -> None:
        self._lines.append(line)
        if self._retry_at is None or time.monotonic() >= self._retry_at:
            with self._surviving_failure():
                self._send_lines()

    def on_end(self, state: str, scores: dict[str, Any]) -> None:
        with self._surviving_failure():
            self._send_lines()
            if scores:
                self._log({f"final_{name}": value for name, value in scores.items()}, self._last_step)
            self._client.set_terminated(self.run_id, _STATUS[state])

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        except Exception as error:  # Each of MLflow's backends raises errors of its own.
            if self._retry_at is None:
                logger.warning(
                    "Logging to MLflow failed. The job goes on, and metrics.jsonl has every figure. %s",
                    mask_message(f"{type(error).__name__}: {error}"),
                )
            now = time.monotonic()
            self._retry_at = now + _PAUSE_FACTOR * (now - began)
            self.run_id = None
        else:
            self._retry_at = None

    def _send_lines(self) -> None:
        if self.run_id is None:
            self._connect()
        for line in self._lines[self._sent :]:
            if line["step"] > self._last_step:
                self._log({name: value for name, value in line.items() if name != "step"}, line["step"])
                self._last_step = line["step"]
        self._sent = len(self._lines)

    def _connect(self) -> None:
        self._client = self._mlflow.MlflowClient(self.tracking_uri)
        stored = self._find_or_create_run()
        self.run_id = stored.info.run_id
        self._log_settings(stored.data.params)
        # Steps after the last checkpoint are taken again, with the same metrics. MLflow would keep both.
        history = self._client.get_metric_history(self.run_id, "epoch")
        self._last_step = max((point.step for point in history), default=0)
        self._sent = 0

    def _find_or_create_experiment(self) -> str:
        if self._experiment_id:
            return self._experiment_id
        known = self._client.get_experiment_by_name(self.experiment)
        return known.experiment_id if known else self._client.create_experiment(self.experiment)

    def _find_or_create_run(self) -> Any:
        client = self._client
        run = self._run
        experiment = self._find_or_create_experiment()
        if found := client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{run.id}'", max_results=1):
            client.update_run(found[0].info.run_id, "RUNNING")
            return found[0]
        name = self.run_name or run.output_dir.rstrip("/").rpartition("/")[2]
        return client.create_run(experiment, tags={RUN_TAG: run.id}, run_name=name)

    def _log_settings(self, stored: dict[str, str]) -> None:
        """MLflow's parameters are immutable, so a value that changes on resuming is logged as a tag."""
        entities = self._mlflow.entities
        own = {name: value for name, value in self._run.settings.items() if not name.startswith("MLflow.")}
        new = [entities.Param(name, value) for name, value in own.items() if name not in stored]
        changed = [
            entities.RunTag(f"resumed_with.{name}", value)
            for name, value in own.items()
            if stored.get(name, value) != value
        ]
        self._client.log_batch(self.run_id, params=new, tags=changed)

    def _log(self, values: dict[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(_to_mlflow_name(name), float(value), now, step)
            for name, value in values.items()
            if isinstance(value, int | float)
        ]
        self._client.log_batch(self.run_id, metrics=metrics)
