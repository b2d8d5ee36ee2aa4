"""Logs a job to MLflow, as one run however often it is resumed."""

import os
import time
from typing import Any

from trainer.callbacks.base import Callback, RunInfo
from trainer.errors import UserError

RUN_TAG = "trainer.run_id"
_STATUS = {"finished": "FINISHED", "preempted": "KILLED", "failed": "FAILED"}


class MLflow(Callback):
    """With no arguments, MLflow's own settings apply, such as MLFLOW_TRACKING_URI."""

    def __init__(
        self, tracking_uri: str | None = None, experiment: str | None = None, run_name: str | None = None
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # read when it is imported
        try:
            import mlflow
        except ImportError as error:
            raise UserError(
                "The MLflow callback needs that library: pip install 'tf-trainer[mlflow]'."
            ) from error
        self._mlflow: Any = mlflow
        self.tracking_uri = tracking_uri
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "tf-trainer")
        self.run_name = run_name
        self.run_id: str | None = None  # MLflow's

    def _found_or_new(self, run: RunInfo) -> Any:
        client = self._client
        known = client.get_experiment_by_name(self.experiment)
        experiment = known.experiment_id if known else client.create_experiment(self.experiment)
        if found := client.search_runs([experiment], f"tags.`{RUN_TAG}` = '{run.id}'", max_results=1):
            client.update_run(found[0].info.run_id, "RUNNING")
            return found[0]
        name = self.run_name or run.output_dir.rstrip("/").rpartition("/")[2]
        return client.create_run(experiment, tags={RUN_TAG: run.id}, run_name=name)

    def on_start(self, run: RunInfo) -> None:
        self.run_id = None
        self._client = self._mlflow.MlflowClient(self.tracking_uri)
        stored = self._found_or_new(run)
        self.run_id = stored.info.run_id
        self._log_settings(run.settings, stored.data.params)
        # Steps after the last checkpoint are taken again, with the same figures. MLflow would keep both.
        history = self._client.get_metric_history(self.run_id, "epoch")
        self._last_step = max((point.step for point in history), default=0)
        for line in run.lines:
            self.on_log(line)

    def _log_settings(self, settings: dict[str, str], stored: dict[str, str]) -> None:
        """A parameter can never change there, so a resume's other value becomes a tag."""
        entities = self._mlflow.entities
        own = {name: value for name, value in settings.items() if not name.startswith("MLflow.")}
        new = [entities.Param(name, value) for name, value in own.items() if name not in stored]
        changed = [
            entities.RunTag(f"resumed_with.{name}", value)
            for name, value in own.items()
            if stored.get(name, value) != value
        ]
        self._client.log_batch(self.run_id, params=new, tags=changed)

    def _log(self, figures: dict[str, Any], step: int) -> None:
        now = int(time.time() * 1000)
        numbers = {name: value for name, value in figures.items() if isinstance(value, int | float)}
        metrics = [self._mlflow.entities.Metric(name, value, now, step) for name, value in numbers.items()]
        self._client.log_batch(self.run_id, metrics=metrics)

    def on_log(self, line: dict[str, Any]) -> None:
        if line["step"] > self._last_step:
            self._log({name: value for name, value in line.items() if name != "step"}, line["step"])
            self._last_step = line["step"]

    def on_end(self, state: str, scores: dict[str, Any]) -> None:
        if self.run_id is None:
            return
        if scores:
            self._log({f"final_{name}": value for name, value in scores.items()}, self._last_step)
        self._client.set_terminated(self.run_id, _STATUS[state])
