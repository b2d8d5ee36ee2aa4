"""A run's checkpoints: saved in the background, pruned after the commit, read newest first."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer import storage
from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.format import MARKER, Checkpoint, DamagedCheckpoint, NewerCheckpoint
from trainer.errors import Interrupted, TrainerError, UserError
from trainer.storage import scratch

logger = logging.getLogger("trainer")


def _numpy_to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A checkpoint's record cannot hold a {type(value).__name__}.")


@dataclass(eq=False)
class CheckpointStore:
    """The step-N folders under `folder`. Any process may read; only the run's one writer may save.

    Only files that a save wrote are ever removed, and only if `is_this_job` accepts the save's record.
    """

    folder: str
    keep: int
    before_commit: Callable[[], None] | None = None
    is_this_job: Callable[[dict[str, Any]], bool] = lambda record: True
    _saving: threading.Thread | None = None
    _failure: TrainerError | None = None

    def save(
        self, step: int, arrays: dict[str, np.ndarray], record: dict[str, Any], pinned: int | None = None
    ) -> None:
        """Start a save, once the previous one has ended. It replaces any later steps.

        The step `pinned` stays as long as this one is among the newest. The arrays are not copied,
        so they must not be changed in place until the save ends.
        """
        self.wait()
        snapshot = json.loads(json.dumps(record, default=_numpy_to_json))
        self._saving = threading.Thread(
            target=self._write_checkpoint,
            args=(step, dict(arrays), snapshot, pinned),
            name="checkpoint",
            daemon=True,
        )
        self._saving.start()

    def check(self) -> None:
        """Raise if a save has failed. Never waits."""
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        """Return once the save under way is committed, or raise why it was not."""
        if self._saving:
            self._saving.join()
        self.check()

    def steps(self) -> list[int]:
        """The committed steps, newest first. Only loading one shows that it is still intact."""
        return [
            step
            for step in self._list_step_folders()
            if storage.exists(storage.join(self.path(step), MARKER))
        ]

    def load(self, step: int) -> Checkpoint:
        try:
            return checkpoint_format.read(self.path(step), step)
        except OSError as error:
            # This does not count as damage, since falling back would lose a checkpoint that may be fine.
            raise TrainerError(f"Cannot read the checkpoint {self.path(step)}: {error}") from error

    def latest(self, accept: Callable[[Checkpoint], bool] | None = None) -> Checkpoint | None:
        """The newest checkpoint that is intact and accepted."""
        for step in self._list_step_folders():
            if self._is_foreign(step):
                logger.warning("%s is not this trainer's, and is left alone.", self.path(step))
                continue
            try:
                checkpoint = self.load(step)
            except DamagedCheckpoint as damage:
                logger.warning("%s Passing over it.", damage)
                continue
            if accept is None or accept(checkpoint):
                return checkpoint
            del checkpoint  # Otherwise two would be in memory at once.
        return None

    def newest_record(self) -> dict[str, Any] | None:
        """The record of the newest checkpoint whose marker is intact. Reads no arrays."""
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                return checkpoint_format.read_record(self.path(step), step)
        return None

    def path(self, step: int) -> str:
        return storage.join(self.folder, f"step-{step}")

    def _list_step_folders(self) -> list[int]:
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in storage.list_names(self.folder))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def _write_checkpoint(
        self, step: int, arrays: dict[str, np.ndarray], record: dict[str, Any], pinned: int | None
    ) -> None:
        folder = self.path(step)
        action = f"Saving the checkpoint {folder}"
        try:
            self._remove_stale_steps(step)
            files = checkpoint_format.write_arrays(folder, arrays)
            arrays.clear()
            if self.before_commit:
                self.before_commit()
            checkpoint_format.write_marker(folder, step, files, record, pinned)
            action = f"Removing old checkpoints from {self.folder}"
            self._prune(step)
        except BaseException as error:  # A panic in safetensors is no Exception, and must not vanish.
            # An outage or a missing permission keeps its own exit code.
            kind = next((kind for kind in (Interrupted, UserError) if isinstance(error, kind)), TrainerError)
            failure = kind(f"{action} failed: {str(error) or type(error).__name__}")
            failure.__cause__ = error
            self._failure = failure

    def _is_foreign(self, step: int) -> bool:
        """Whether another program wrote what has this step's name."""
        folder = self.path(step)
        if os.path.isfile(folder):
            return True
        return bool(storage.list_names(folder)) and not checkpoint_format.list_saved_files(folder, step)

    def _may_remove(self, step: int) -> bool:
        if os.path.islink(self.path(step)):  # The trainer makes no links, so this one is the user's.
            return False
        try:
            return self.is_this_job(checkpoint_format.read_record(self.path(step), step))
        except NewerCheckpoint:
            return False
        except DamagedCheckpoint:
            return not self._is_foreign(step)

    def _remove_stale_steps(self, saving: int) -> None:
        committed = self.steps()
        if saving in committed and not self._may_remove(saving):
            raise UserError(f"its {MARKER} is not this job's. Move that folder away; the run then resumes.")
        for step in self._list_step_folders():
            # Unfinished saves go first, since they may be what fills the disk. Later steps are stale too:
            # the run resumed from before them, and dropped their metrics.
            if (step not in committed or step > saving) and self._may_remove(step):
                self._remove(step)

    def _prune(self, saved: int) -> None:
        """Keeps the newest `keep` intact checkpoints and the steps that they pin, and removes the rest."""
        intact = 0
        spared = set()
        for step in filter(self._may_remove, self._list_step_folders()):
            try:
                needed, pinned = checkpoint_format.verify(self.path(step), step)
            except DamagedCheckpoint:
                if step == saved:  # The new checkpoint is bad, so the older ones must stay.
                    raise
                self._remove(step)
                continue
            intact += 1
            if intact <= self.keep:
                spared.add(pinned)
            self._remove(step, keep=needed if intact <= self.keep or step in spared else ())

    def _remove(self, step: int, keep: Collection[str] = ()) -> None:
        folder = self.path(step)
        # The marker goes first, so that a half-removed checkpoint is not listed.
        for name in checkpoint_format.list_saved_files(folder, step):
            if name not in keep:
                storage.remove(storage.join(folder, name))
        if not storage.is_remote(folder):
            scratch.remove_abandoned(Path(folder))
            with contextlib.suppress(OSError):  # The folder may still hold kept files, or the user's.
                os.rmdir(folder)
