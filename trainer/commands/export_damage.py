"""Whether a finished run's model/ is still as it was written. What a person has edited is no damage."""

import json
from dataclasses import dataclass, field

import safetensors

from trainer import storage
from trainer.commands.ledger import Files
from trainer.hub.files import EXTRA_WEIGHTS

_CARD = "README.md"
_WEIGHTS = ("model.safetensors", EXTRA_WEIGHTS)
_ALWAYS_EXPORTED = ("config.json", "tokenizer.json", "tokenizer_config.json")


@dataclass
class Changes:
    damaged: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)


def _is_well_formed(path: str) -> bool:
    try:
        with storage.reading(path) as file:
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            elif file.suffix == ".safetensors":
                with safetensors.safe_open(file, "np"):  # holds the file's length to its header
                    pass
            return file.stat().st_size > 0
    except (FileNotFoundError, ValueError, safetensors.SafetensorError):
        return False


def _without_checksums(folder: str) -> Changes:
    """The first release recorded none, so only a file that is missing or cut short shows."""
    present = storage.list_names(folder)
    weights = [name for name in _WEIGHTS if name in present] or [_WEIGHTS[0]]
    optional = [name for name in present if name == "generation_config.json"]
    names = [*_ALWAYS_EXPORTED, *weights, *optional]
    return Changes(damaged=[name for name in names if not _is_well_formed(storage.join(folder, name))])


def changes_in(folder: str, written: Files) -> Changes:
    if not written:
        return _without_checksums(folder)
    changes = Changes()
    for name, expected in written.items():
        path = storage.join(folder, name)
        if not storage.exists(path):
            if name != _CARD:  # no model needs its card
                changes.damaged.append(name)
            continue
        found = storage.checksum(path)
        if found == expected:
            continue
        if _could_be_an_edit(path, found.size, expected.size):
            changes.edited.append(name)
        else:
            changes.damaged.append(name)
    if "config.json" in changes.edited:  # save_pretrained rewrites both, and those weights are the user's
        saved_again = [name for name in changes.damaged if name.endswith(".safetensors")]
        for name in saved_again:
            if _is_well_formed(storage.join(folder, name)):
                changes.damaged.remove(name)
                changes.edited.append(name)
    return changes


def _could_be_an_edit(path: str, size: int, written_size: int) -> bool:
    """A fault flips bits or cuts the end off. A person leaves a sound file of another length."""
    if path.endswith(_CARD):  # Losing a correction would be worse than keeping a flaw.
        return size > 0
    if size == written_size:
        return False
    if path.endswith((".json", ".safetensors")):
        return _is_well_formed(path)
    # A template has no form to check. A shortened one counts as edited if it ends where a tag does.
    return size > written_size or storage.read_bytes(path).rstrip().endswith(b"}")
