"""Compares an exported folder with the manifest, and tells the user's edits from damage."""

import json
from dataclasses import dataclass, field

import safetensors

from trainer import storage
from trainer.storage import Checksums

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
                with safetensors.safe_open(file, "np"):  # checks the file's length against its header
                    pass
            return file.stat().st_size > 0
    except (FileNotFoundError, ValueError, safetensors.SafetensorError):
        return False


def changes_in(folder: str, written: Checksums, replaced: Checksums | None = None) -> Changes:
    """`replaced` has the files of the previous export, which a kill may have left in place."""
    changes = Changes()
    same_size_weights = []
    for name, expected in written.items():
        path = storage.join(folder, name)
        if not storage.exists(path):
            if name != CARD:  # A model loads without its card.
                changes.damaged.append(name)
            continue
        found = storage.checksum(path)
        if found == expected:
            continue
        if found == (replaced or {}).get(name) or not _could_be_an_edit(path, found.size, expected.size):
            changes.damaged.append(name)
        elif is_weights(name) and found.size == expected.size:
            same_size_weights.append(name)
        elif expected != storage.UNKNOWN_CHECKSUM:
            changes.edited.append(name)
    # Changed weights of the same length may be corrupt. They count as an edit only if the config changed
    # too, since save_pretrained writes both.
    (changes.edited if CONFIG in changes.edited else changes.damaged).extend(same_size_weights)
    return changes


def _could_be_an_edit(path: str, size: int, written_size: int) -> bool:
    if not is_well_formed(path):
        return False
    if path.endswith((".json", ".safetensors", CARD)):
        return True
    # A template cannot be validated. A shorter one counts as edited if it ends with a whole tag.
    is_template = path.endswith(".jinja")
    return is_template and (size >= written_size or storage.read_bytes(path).rstrip().endswith(b"}"))
