"""Holds the large files of a folder that is being published, in a hidden folder beside it in the bucket.

The local disk then needs room for only one of them, and the published folder stays whole until all the
new files are in the bucket.
"""

import contextlib
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.errors import TrainerError
from trainer.storage import scratch
from trainer.storage.checksums import Checksums
from trainer.storage.gcs import objects
from trainer.storage.gcs.client import call
from trainer.storage.gcs.transfer import check_fence
from trainer.storage.paths import join, split


def _folder_for(destination: str) -> str:
    parent, name = posixpath.split(destination.rstrip("/"))
    return join(parent, scratch.PREFIX + name)


@contextlib.contextmanager
def cleared(destination: str) -> Iterator[None]:
    """Removes what a killed job has staged for this destination, and this one's files if the block fails."""
    folder = _folder_for(destination)
    objects.remove(folder)
    try:
        yield
    except Exception:
        with contextlib.suppress(TrainerError):  # The first error is the one to report.
            objects.remove(folder)
        raise


def stage(file: Path, name: str, destination: str) -> None:
    objects.upload(file, join(_folder_for(destination), name))
    file.unlink()


def checksums(destination: str) -> Checksums:
    return {name: entry.checksum for name, entry in objects.entries(_folder_for(destination)).items()}


def move_into_place(name: str, destination: str) -> None:
    """GCS copies the object itself, so its bytes do not pass through this host again."""
    source = join(_folder_for(destination), name)
    target = join(destination, name)

    def rewrite(bucket: Any, target_name: str) -> None:
        token = None
        while True:  # A large object may take several requests.
            check_fence(target)
            token, _, _ = bucket.blob(target_name).rewrite(bucket.blob(split(source)[1]), token, retry=None)
            if token is None:
                return

    call(target, rewrite)
    objects.delete(source)
