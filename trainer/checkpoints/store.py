"""A run's checkpoints: saved in the background, pruned after the commit, read newest first."""

import contextlib
import functools
import json
import logging
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints import writing
from trainer.checkpoints.array_files import Piece
from trainer.checkpoints.format import MARKER, DamagedCheckpoint
from trainer.checkpoints.reading import Checkpoint, StoredArrays, reporting_read_errors
from trainer.checkpoints.step_folders import StepFolders
from trainer.checkpoints.workers import Workers
from trainer.errors import Interrupted, TrainerError, UserError

logger = logging.getLogger("trainer")


def _numpy_to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A checkpoint's record cannot hold a {type(value).__name__}.")


class CheckpointStore:
    """The step-N folders under `folder`. Any process may read; only the run that holds the folder may save.

    Given `workers`, all of them must call `save`, `open`, `verify`, `load` and `latest` together. The chief's
    view of the folder is the one that counts, and only the chief commits and removes.
    """

    def __init__(
        self,
        folder: str,
        keep: int,
        before_commit: Callable[[], None] = lambda: None,
        is_this_job: Callable[[dict[str, Any]], bool] = lambda record: True,
        workers: Workers | None = None,
    ) -> None:
        self.folder = folder
        self.keep = keep
        self.before_commit = before_commit
        self.workers = workers or Workers()
        self._folders = StepFolders(folder, is_this_job)
        self._is_shared: bool | None = None  # The first save finds out.
        self._saving: threading.Thread | None = None
        self._failure: BaseException | None = None

    def path(self, step: int) -> str:
        return self._folders.path(step)

    def steps(self) -> list[int]:
        """The committed steps, newest first. Only loading one shows that it is still intact."""
        return self._folders.committed_steps()

    def newest_record(self) -> dict[str, Any] | None:
        """The record of the newest checkpoint whose marker is intact. Reads no arrays."""
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpoint):
                return checkpoint_format.read_record(self.path(step), step)
        return None

    # Saving.

    def save(
        self,
        step: int,
        arrays: Mapping[str, np.ndarray | Piece],
        record: dict[str, Any],
        pinned: int | None = None,
    ) -> None:
        """Start a save of this worker's `arrays`, once the previous one has ended. It replaces later steps.

        The step `pinned` stays as long as this one is among the newest. The arrays are not copied,
        so they must not be changed in place until the save ends.
        """
        self.wait()
        snapshot = json.loads(json.dumps(record, default=_numpy_to_json))
        pieces = {name: Piece.of(array) for name, array in arrays.items()}
        self.workers.meet()
        self._saving = threading.Thread(
            target=self._write_checkpoint,
            args=(step, pieces, snapshot, pinned),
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

    def _write_checkpoint(
        self, step: int, pieces: writing.Pieces, record: dict[str, Any], pinned: int | None
    ) -> None:
        workers = self.workers
        folder = self.path(step)

        def prepare() -> str:
            self._folders.remove_stale(step)
            return secrets.token_hex(4)  # Fresh names leave an earlier save of this step whole.

        def commit() -> None:
            self.before_commit()
            checkpoint_format.write_marker(folder, step, files, record, pinned)

        action = f"Saving the checkpoint {folder}"
        try:
            save_id = workers.run_on_chief(prepare)
            if self._is_shared is None:
                self._is_shared = writing.share_folder(workers, folder, save_id)
            files = writing.write_pieces(workers, folder, save_id, pieces, self._is_shared)
            workers.run_on_chief(commit)
            action = f"Removing old checkpoints from {self.folder}"
            self._prune(step)
        except BaseException as error:
            self._failure = error if workers.is_lost_connection(error) else _describe_failure(action, error)

    def _prune(self, saved: int) -> None:
        """Keeps the newest `keep` intact checkpoints and the steps that they pin, and removes the rest."""
        run_on_chief = self.workers.run_on_chief
        intact = 0
        spared = set()
        for step in run_on_chief(self._folders.removable_steps):
            needed: set[str] = set()
            if intact < self.keep or step in spared:
                folder = self.path(step)
                try:
                    marker = run_on_chief(functools.partial(checkpoint_format.read_marker, folder, step))
                    self._verify_files(folder, marker["files"])
                except DamagedCheckpoint:
                    if step == saved:  # The new checkpoint is bad, so the older ones must stay.
                        raise
                else:
                    needed = {MARKER, *marker["files"]}
                    intact += 1
                    if intact <= self.keep:
                        spared.add(marker["pinned"])
            run_on_chief(functools.partial(self._folders.remove, step, needed))

    # Reading.

    def open(self, step: int) -> Checkpoint:
        """Reads the marker. The arrays are read and checked as they are used."""
        folder = self.path(step)
        self.workers.meet()
        with reporting_read_errors(folder):
            marker = self.workers.run_on_chief(lambda: checkpoint_format.read_indexed_marker(folder, step))
        return Checkpoint(step, StoredArrays(folder, marker["files"]), marker["record"])

    def verify(self, checkpoint: Checkpoint) -> None:
        """Raises DamagedCheckpoint unless every file is intact. On GCS this downloads nothing."""
        with reporting_read_errors(checkpoint.arrays.folder):
            self._verify_files(checkpoint.arrays.folder, checkpoint.arrays.files)

    def _verify_files(self, folder: str, files: dict[str, Any]) -> None:
        """The workers share the reading. The chief then checks any files that another could not confirm."""
        workers = self.workers

        def check_shares(ranks: list[int]) -> bool:
            for name, entry in files.items():
                if checkpoint_format.file_number(name) % workers.count in ranks:
                    checkpoint_format.check_file(folder, name, entry)
            return True

        confirmed = workers.try_on_all(lambda: check_shares([workers.rank]))
        if in_doubt := [rank for rank, is_confirmed in enumerate(confirmed) if not is_confirmed]:
            workers.run_on_chief(lambda: check_shares(in_doubt))

    def load(self, step: int) -> Checkpoint:
        """Opens a checkpoint that is intact."""
        checkpoint = self.open(step)
        self.verify(checkpoint)
        return checkpoint

    def latest(self, accept: Callable[[Checkpoint], bool] | None = None) -> Checkpoint | None:
        """The newest checkpoint that is intact, or that `accept` takes.

        `accept` gets a checkpoint whose files are unchecked, so that it can check them as it loads them.
        """
        self.workers.meet()
        for step in self.workers.run_on_chief(self._folders.all_steps):
            if self.workers.run_on_chief(functools.partial(self._folders.is_foreign, step)):
                logger.warning("%s is not this trainer's, and is left alone.", self.path(step))
                continue
            try:
                if accept is None:
                    return self.load(step)
                if accept(checkpoint := self.open(step)):
                    return checkpoint
            except DamagedCheckpoint as damage:
                logger.warning("%s Passing over it.", damage)
        return None


def _describe_failure(action: str, error: BaseException) -> TrainerError:
    """An outage or a missing permission keeps its own exit code."""
    kind = next((kind for kind in (Interrupted, UserError) if isinstance(error, kind)), TrainerError)
    failure = kind(f"{action} failed: {str(error) or type(error).__name__}")
    failure.__cause__ = error
    return failure
