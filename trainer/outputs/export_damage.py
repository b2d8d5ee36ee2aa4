"""Whether an exported folder is still as it was written. What a person has edited is no damage."""

import json
from dataclasses import dataclass, field

import safetensors

from trainer import storage
from trainer.outputs.manifest import Files

CARD = "README.md"
CONFIG = "config.json"


@dataclass
class Changes:
    damaged: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def is_well_formed(path: str) -> bool:
    try:
        with storage.reading(path) as file:
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif is_weights(path):
                with safetensors.safe_open(file, "np"):  # holds the file's length to its header
                    pass
            return file.stat().st_size > 0
    except (FileNotFoundError, ValueError, safetensors.SafetensorError):
        return False


def changes_in(folder: str, written: Files, replaced: Files | None = None) -> Changes:
    """`replaced` has the files of the export before, which a kill may have left in the new one's place."""
    changes = Changes()
    doubtful = []
    for name, expected in written.items():
        path = storage.join(folder, name)
        if not storage.exists(path):
            if name != CARD:  # no model needs its card
                changes.damaged.append(name)
            continue
        found = storage.checksum(path)
        if found == expected:
            continue
        if found == (replaced or {}).get(name) or not _could_be_an_edit(path, found.size, expected.size):
            changes.damaged.append(name)
        elif is_weights(name) and found.size == expected.size:
            doubtful.append(name)
        elif expected != storage.UNKNOWN_CHECKSUM:
            changes.edited.append(name)
    # Weights of the same length may have a flipped bit. But save_pretrained rewrites the config with them.
    (changes.edited if CONFIG in changes.edited else changes.damaged).extend(doubtful)
    return changes


def _could_be_an_edit(path: str, size: int, written_size: int) -> bool:
    if not is_well_formed(path):
        return False
    if path.endswith((".json", ".safetensors", CARD)):
        return True
    # A template has no form to check. A shortened one counts as edited if it ends where a tag does.
    is_template = path.endswith(".jinja")
    return is_template and (size >= written_size or storage.read_bytes(path).rstrip().endswith(b"}"))
