"""A local folder for a gs:// run's logs and other small files, uploaded as they change."""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from trainer.errors import TrainerError
from trainer.storage import local, scratch
from trainer.storage.checksums import TICK_NANOSECONDS, Checksum, FileVersion, file_checksum
from trainer.storage.gcs import objects
from trainer.storage.output_names import STATUS, TENSORBOARD
from trainer.storage.paths import is_hidden, join
from trainer.storage.write_errors import annotate_disk_errors

logger = logging.getLogger("trainer")

SYNC_SECONDS = 5.0
# Systems clear old files from the temporary folder, and a deletion here is passed on to the bucket.
_TOUCH_NANOSECONDS = 3600 * 10**9


class Mirror:
    def __init__(self, folder: Path, remote: str, wanted: Callable[[str], bool]) -> None:
        self._wanted = wanted
        self._folder = folder
        self._remote = remote
        self._uploaded: dict[str, Checksum] = {}
        self._stable_versions: dict[str, FileVersion] = {}
        self._failure: TrainerError | None = None
        self._syncing = threading.Lock()
        self._stop = threading.Event()
        self._uploader = threading.Thread(target=self._keep_syncing, name="mirror", daemon=True)

    def __enter__(self) -> Self:
        with annotate_disk_errors(str(self._folder)):
            objects.retry_if_changed(self._download_existing)
        self._uploader.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        self._uploader.join()
        try:
            self.sync()
        except TrainerError as failure:
            if error is None:
                raise
            # The error that ended the run is the one to report.
            logger.warning("The last logs did not reach %s: %s", self._remote, failure)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def sync(self) -> None:
        with self._syncing:
            try:
                names = [name for name in local.list_files(str(self._folder)) if not is_hidden(name)]
                # The status goes last, so whoever reads "finished" finds the results there too.
                for name in sorted(names, key=lambda name: name == STATUS):
                    self._upload_if_changed(name)
                self._folder.stat()  # If the whole mirror is gone, that is a failure and not a deletion.
                for name in self._uploaded.keys() - names:
                    if not (self._folder / name).exists():
                        objects.delete(join(self._remote, name))
                        del self._uploaded[name]
                        self._stable_versions.pop(name, None)
            except OSError as error:
                raise TrainerError(f"Could not upload the logs to {self._remote}: {error}") from error

    def _download_existing(self) -> None:
        events = objects.entries(join(self._remote, TENSORBOARD))
        entries = objects.entries(self._remote, recursive=False)
        entries |= {join(TENSORBOARD, name): entry for name, entry in events.items()}
        for name, entry in entries.items():
            if self._wanted(name) and not is_hidden(name):
                self._uploaded[name] = file_checksum(objects.download(entry, self._folder, name))

    def _upload_if_changed(self, name: str) -> None:
        file = self._folder / name
        now = time.time_ns()
        try:
            stat = file.stat()
            if now - stat.st_mtime_ns > _TOUCH_NANOSECONDS:
                os.utime(file)
            version = FileVersion.of(stat)
            if self._stable_versions.get(name) == version:
                return
            with annotate_disk_errors(tempfile.gettempdir()), scratch.scratch_folder() as folder:
                # Upload a snapshot, since the run may go on appending to the original.
                snapshot = Path(shutil.copyfile(file, folder / "snapshot"))
                checksum = file_checksum(snapshot)
                if self._uploaded.get(name) != checksum:
                    objects.upload(snapshot, join(self._remote, name))
                    self._uploaded[name] = checksum
        except FileNotFoundError as error:
            if error.filename == str(file):  # Renamed or removed since the listing.
                return
            raise
        if now - stat.st_ctime_ns > TICK_NANOSECONDS:  # A later edit cannot have this version.
            self._stable_versions[name] = version

    def _keep_syncing(self) -> None:
        try:
            while not self._stop.wait(SYNC_SECONDS):
                self.sync()
        except TrainerError as error:
            self._failure = error
        except Exception as error:
            self._failure = TrainerError(f"Could not upload the logs to {self._remote}: {error!r}")
