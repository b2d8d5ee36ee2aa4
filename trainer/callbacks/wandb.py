"""Logs a job to Weights & Biases, as one run however often it is resumed. Its failures never end the job."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from trainer.callbacks import Callback, RunInfo
from trainer.errors import UserError
from trainer.redaction import mask_message

logger = logging.getLogger("trainer")


class WandB(Callback):
    """With no arguments, wandb's own settings apply, such as WANDB_PROJECT and WANDB_MODE."""

    def __init__(
        self, project: str | None = None, entity: str | None = None, run_name: str | None = None
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It is read when wandb is imported.
        try:
            import wandb
        except ImportError as error:
            raise UserError(
                "The WandB callback needs that library: pip install 'tf-trainer[wandb]'."
            ) from error
        self._wandb: Any = wandb
        self.project = project or os.environ.get("WANDB_PROJECT") or "tf-trainer"
        self.entity = entity
        self.run_name = run_name
        self._run: Any = None

    @contextlib.contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # wandb's errors share no base class with those of its connections.
            logger.warning(
                "Logging to W&B failed. The job goes on, and metrics.jsonl has every figure. %s",
                mask_message(f"{type(error).__name__}: {error}"),
            )
            self._run = None

    def on_start(self, run: RunInfo) -> None:
        with self._surviving_failure():
            # The command line, the console's text and uncommitted code may hold secrets.
            settings = self._wandb.Settings(
                console="off", x_disable_meta=True, disable_git=True, save_code=False
            )
            self._run = self._wandb.init(
                project=self.project,
                entity=self.entity,
                name=self.run_name or run.output_dir.rstrip("/").rpartition("/")[2],
                id=run.id,
                resume="allow",
                reinit="create_new",  # A run that the program itself has open is left alone.
                settings=settings,
            )
            self._run.config.update(run.settings, allow_val_change=True)
        # An offline run cannot ask which lines were logged before. They are in its earlier files.
        if self._run and not self._run.offline:
            for line in run.lines:
                self.on_log(line)

    def on_log(self, line: dict[str, Any]) -> None:
        with self._surviving_failure():
            # Steps after the last checkpoint are taken again, with the same metrics.
            if self._run and line["step"] >= self._run.step:
                values = {name: value for name, value in line.items() if name != "step"}
                self._run.log(values, step=line["step"], commit=True)

    def on_end(self, state: str, scores: dict[str, Any]) -> None:
        if not self._run:
            return
        with self._surviving_failure():
            numbers = {name: value for name, value in scores.items() if isinstance(value, int | float)}
            self._run.summary.update({f"final_{name}": value for name, value in numbers.items()})
            if state == "preempted":
                self._run.mark_preempting()
            self._run.finish(exit_code=int(state != "finished"))
        self._run = None
