"""Local and gs:// paths behind one small interface. Google's client is imported on first use."""

from trainer.storage.cache import cache_folder, cache_location, local_copy
from trainer.storage.checksums import UNKNOWN_CHECKSUM, Checksum, Checksums, file_checksum
from trainer.storage.files import (
    checksum,
    exists,
    glob,
    is_folder,
    list_files,
    list_names,
    read_bytes,
    read_head,
    reading,
    remove,
    upload,
    write_bytes,
    writing,
)
from trainer.storage.paths import is_hidden, is_remote, join, refuse_other_schemes
from trainer.storage.publish import publishing
from trainer.storage.run_folder import RunFolder
from trainer.storage.write_errors import naming

__all__ = [
    "UNKNOWN_CHECKSUM",
    "Checksum",
    "Checksums",
    "RunFolder",
    "cache_folder",
    "cache_location",
    "checksum",
    "exists",
    "file_checksum",
    "glob",
    "is_folder",
    "is_hidden",
    "is_remote",
    "join",
    "list_files",
    "list_names",
    "local_copy",
    "naming",
    "publishing",
    "read_bytes",
    "read_head",
    "reading",
    "refuse_other_schemes",
    "remove",
    "upload",
    "write_bytes",
    "writing",
]
