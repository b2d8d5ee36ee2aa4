"""Locks an output folder for one writer: with a file lock on a disk, and with a lease on GCS."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trainer.errors import UserError
from trainer.storage import local, scratch
from trainer.storage.paths import is_remote, refuse_other_schemes

if TYPE_CHECKING:
    from trainer.storage.gcs.lease import Lease
    from trainer.storage.gcs.mirror import Mirror

logger = logging.getLogger("trainer")


class RunFolder:
    """While entered, this process is the folder's only writer.

    Small files that change often, such as logs, are written under `local` with ordinary file I/O. That is
    the folder itself, or for gs:// a mirror whose changes are uploaded in the background. The mirror starts
    with the files that `live` accepts.
    """

    local: Path

    def __init__(self, path: str, live: Callable[[str], bool] = lambda name: True) -> None:
        refuse_other_schemes(path)
        self.path = path
        self._live = live
        self._lease: Lease | None = None
        self._mirror: Mirror | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if is_remote(self.path):
                self._claim_remote(stack)
            else:
                self._claim_local(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stack.__exit__(*exception)  # type: ignore[arg-type]
        finally:
            self._lease = self._mirror = None

    def sync(self) -> None:
        """Return once every change under `local` is in the folder. Any thread may call it."""
        if self._lease and self._mirror:
            self._lease.confirm()
            self._mirror.sync()
        elif not is_remote(self.path):  # A preempted machine loses what is only in the page cache.
            for file in (*self.local.glob("*.jsonl"), *self.local.glob("tensorboard/events.*")):
                if self._live(str(file.relative_to(self.local))):
                    local.flush(file)

    def check(self) -> None:
        """Raise if the claim was lost or uploads have failed for good. Never waits."""
        if self._lease and self._mirror:
            self._lease.check()
            self._mirror.check()

    def _claim_local(self, stack: contextlib.ExitStack) -> None:
        self.local = Path(self.path)
        try:
            self.local.mkdir(parents=True, exist_ok=True)
            # The lock file is never deleted, or two processes could each lock a file of this name.
            file = stack.enter_context((self.local / ".lock").open("ab"))
            if not scratch.lock(file, wait=False):
                logger.warning("%s has no file locks, so a second run on it would not be refused.", self.path)
            with scratch.scratch_folder(self.local) as probe:
                (probe / "probe").write_bytes(b"written")
        except BlockingIOError:
            raise UserError(
                f"Another run is writing to {self.path}. Stop it, or choose another Run.output_dir."
            ) from None
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UserError(
                f"Cannot write to the output folder {self.path}: {reason}. "
                "Set Run.output_dir to a folder that can be written."
            ) from error

    def _claim_remote(self, stack: contextlib.ExitStack) -> None:
        from trainer.storage.gcs.lease import Lease
        from trainer.storage.gcs.mirror import Mirror

        # Writing the lease is also the proof that the folder can be written.
        self._lease = stack.enter_context(Lease(self.path))
        self.local = stack.enter_context(scratch.scratch_folder())
        self._mirror = stack.enter_context(Mirror(self.local, self.path, self._live))
