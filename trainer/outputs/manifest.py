"""Which of the outputs that bear no signature we wrote, and the checksums of an export's files."""

import json
from pathlib import Path

from trainer import storage
from trainer.outputs import names

FORMAT = 1
Files = dict[str, storage.Checksum]


def checksums_in(folder: Path) -> Files:
    return {name: storage.file_checksum(folder / name) for name in storage.list_files(str(folder))}


def replaced_by(output: str) -> str:
    """The entry for the files that an output takes the place of. It lasts until they are gone."""
    return f"{output} (replaced)"


def read(folder: str) -> dict[str, Files] | None:
    """None if it is absent or damaged."""
    try:
        wrote = json.loads(storage.read_bytes(storage.join(folder, names.LEDGER)))["wrote"]
        return {
            output: {name: storage.Checksum(**checksum) for name, checksum in files.items()}
            for output, files in wrote.items()
        }
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def write(folder: str, entries: dict[str, Files]) -> None:
    wrote = {
        output: {name: checksum._asdict() for name, checksum in files.items()}
        for output, files in entries.items()
    }
    text = json.dumps({"format": FORMAT, "wrote": wrote}, indent=2)
    storage.write_bytes(storage.join(folder, names.LEDGER), text.encode())
