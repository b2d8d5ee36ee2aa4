"""The step-N folders of a run: which there are, whose they are, and removing them."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.format import MARKER, DamagedCheckpoint, NewerCheckpoint
from trainer.errors import UserError
from trainer.storage import scratch


@dataclass(frozen=True)
class StepFolders:
    """Only files that a save wrote are ever removed, and only if `is_this_job` accepts the save's record."""

    root: str
    is_this_job: Callable[[dict[str, Any]], bool]

    def path(self, step: int) -> str:
        return storage.join(self.root, f"step-{step}")

    def all_steps(self) -> list[int]:
        """Newest first, with those of unfinished saves and of other programs."""
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", name) for name in storage.list_names(self.root))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def committed_steps(self) -> list[int]:
        return [step for step in self.all_steps() if storage.exists(storage.join(self.path(step), MARKER))]

    def removable_steps(self) -> list[int]:
        return list(filter(self._may_remove, self.all_steps()))

    def is_foreign(self, step: int) -> bool:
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
            return not self.is_foreign(step)

    def remove_stale(self, saving: int) -> None:
        committed = self.committed_steps()
        if saving in committed and not self._may_remove(saving):
            raise UserError(f"its {MARKER} is not this job's. Move that folder away; the run then resumes.")
        for step in self.all_steps():
            # Unfinished saves go first, since they may be what fills the disk. Later steps are stale too:
            # the run resumed from before them, and dropped their metrics.
            if (step not in committed or step > saving) and self._may_remove(step):
                self.remove(step)

    def remove(self, step: int, keep: Collection[str] = ()) -> None:
        folder = self.path(step)
        # The marker goes first, so that a half-removed checkpoint is not listed.
        for name in checkpoint_format.list_saved_files(folder, step):
            if name not in keep:
                storage.remove(storage.join(folder, name))
        if not storage.is_remote(folder):
            scratch.remove_abandoned(Path(folder))
            with contextlib.suppress(OSError):  # The folder may still hold kept files, or the user's.
                os.rmdir(folder)
