"""Tells a user's edits to an output from damage, and keeps them when the output is written again."""

import itertools
import json
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainer import storage
from trainer.hub.files.json_files import write_json
from trainer.hub.files.shards import INDEX, SINGLE_FILE
from trainer.hub.pretrained import NOTES_KEY, exported_dtype
from trainer.storage import Checksums
from trainer.storage import output_names as names
from trainer.storage.tensor_files import is_weights, is_well_formed

logger = logging.getLogger("trainer")

CARD = "README.md"
CONFIG = "config.json"


@dataclass
class Changes:
    damaged: list[str] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)


def compare_export(folder: str, written: Checksums, replaced: Checksums | None = None) -> Changes:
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


def back_up(run_folder: str, files: Sequence[str]) -> None:
    """Copies files that are about to be replaced into a new folder under backups/."""
    if not files:
        return
    numbered = (storage.join(run_folder, names.BACKUPS, str(number)) for number in itertools.count(1))
    backup = next(folder for folder in numbered if not storage.exists(folder))
    for name in files:
        with (
            storage.reading(storage.join(run_folder, name)) as file,
            storage.writing(storage.join(backup, name)) as copy,
        ):
            shutil.copy(file, copy)  # This keeps the mode, since a config with a secret is private.
    logger.warning(
        "These files are written anew. They may hold your changes, so the old ones are now in %s: %s",
        backup,
        ", ".join(files),
    )


def preserve_edits(
    run_folder: str, export: str, staged: Path, fresh: Checksums, written: Checksums, replaced: Checksums
) -> Checksums:
    """Puts the edits that still apply into `staged`, and backs the others up.

    `fresh` has the checksums of the new export, and `written` those of the last. Returns the files that
    the new one replaces.
    """
    folder = storage.join(run_folder, export)
    edited = compare_export(folder, written, replaced).edited
    # An edit still applies to a file that we would write as we did before.
    kept = [name for name in edited if fresh.get(name) == written[name]]
    if any(is_weights(name) and name not in kept for name in edited):
        edited = kept = []  # The user's config and tokenizer belong with the user's weights.
    # Loaders prefer a single file to an index, so one that the user has saved would hide the new shards.
    in_the_way = {*fresh, *written, *([SINGLE_FILE] if INDEX in fresh else [])}
    found = {
        name: storage.checksum(storage.join(folder, name))
        for name in storage.list_files(folder)
        if name in in_the_way
    }
    changed = [
        name
        for name, checksum in found.items()
        if checksum.size and checksum not in (fresh.get(name), written.get(name), replaced.get(name))
    ]
    if CARD in changed and CARD not in kept and written.get(CARD) != storage.UNKNOWN_CHECKSUM:
        kept = [*kept, CARD]
        logger.warning(
            "%s stays as you have edited it. Bring its figures up to date from %s.",
            storage.join(folder, CARD),
            storage.join(run_folder, names.REPORT),
        )
    for name in kept:
        with storage.reading(storage.join(folder, name)) as file:
            shutil.copyfile(file, staged / name)
        if is_weights(name):
            storage.offload(staged, name, folder)
    if CONFIG in edited and CONFIG not in kept:
        _merge_config(storage.join(folder, CONFIG), staged / CONFIG)
    lost = [name for name in changed if name not in kept and _is_worth_keeping(storage.join(folder, name))]
    back_up(run_folder, [storage.join(export, name) for name in lost])
    return {name: checksum for name, checksum in found.items() if name not in kept}


def _merge_config(edited: str, fresh: Path) -> None:
    """Between two exports of one job only our notes and the dtype change, so the rest stays the user's."""
    ours = json.loads(fresh.read_bytes())
    theirs = json.loads(storage.read_bytes(edited))
    if exported_dtype(theirs) != exported_dtype(ours):
        theirs.pop("torch_dtype", None)  # transformers 4 wrote the dtype under this name.
        theirs["dtype"] = ours["dtype"]
    write_json(fresh, theirs | {NOTES_KEY: ours[NOTES_KEY]})


def _is_worth_keeping(path: str) -> bool:
    """Invalid JSON may be an edit with a typo. Invalid weights are useless, and too large to keep."""
    return not is_weights(path) or is_well_formed(path)
