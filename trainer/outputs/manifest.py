"""The manifest, which says which files in an output folder are ours. All others are foreign.

An output is entered in the manifest before it appears, so a kill never leaves a file of ours that looks
foreign. A foreign file is never replaced: the job is refused instead.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainer import storage
from trainer.config import Config
from trainer.errors import UserError
from trainer.hub.pretrained import NOTES_KEY
from trainer.migrations import outputs as migration
from trainer.migrations.outputs import Entries
from trainer.outputs import edits
from trainer.storage import Checksums
from trainer.storage import output_names as names

FORMAT = 2  # Format 1 listed only the exports and the predictions.
_MAX_LISTED = 8  # in a message, for each folder


def replaced_by(output: str) -> str:
    """The name of the entry for an output's previous files, which a kill may leave in place."""
    return f"{output} (replaced)"


def _listed_checksums(entries: Entries, name: str) -> list[storage.Checksum]:
    return [*entries[name].values(), *entries.get(replaced_by(name), {}).values()]


def read_manifest(folder: str) -> tuple[int | None, Entries | None]:
    """Returns the format and the entries. Both are None if the manifest is absent or damaged."""
    try:
        stored = json.loads(storage.read_bytes(storage.join(folder, names.MANIFEST)))
        return stored["format"], {
            output: {name: storage.Checksum(**checksum) for name, checksum in files.items()}
            for output, files in stored["wrote"].items()
        }
    except (FileNotFoundError, IsADirectoryError, ValueError, KeyError, TypeError, AttributeError):
        return None, None


class Manifest:
    """Opening it writes nothing, so it can be consulted before the folder is locked."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = config.required("Run.output_dir")
        storage.refuse_other_schemes(self.folder)
        self._listing = self._list_folder()
        version, stored = read_manifest(self.folder) if names.MANIFEST in self._listing else (None, None)
        self._stored = stored if version == FORMAT else None
        self._stored_model = (stored or {}).get(names.MODEL)
        if self._stored and self._is_up_to_date(self._stored):
            self._is_used = True
            entries = self._stored
        else:
            self._is_used, entries = migration.rebuild_manifest(self.folder, self._listing, stored)
        # Once the user has deleted an output, whatever appears under its name is theirs.
        self._entries = {
            name: files
            for name, files in entries.items()
            if name in names.CHANGING or self._exists(name.removesuffix(replaced_by("")))
        }

    @property
    def is_training_run(self) -> bool:
        return names.JOB_FILE in self._entries

    def files_of(self, name: str) -> Checksums:
        """The checksums of an output's files, as we last wrote them."""
        return self._entries.get(name, {})

    def refuse_for_mode(self, mode: str) -> None:
        """Refuses a folder with foreign files under the names that this mode writes.

        A folder that no job has used yet may be another program's, so there every mode's names count.
        """
        if self._is_used:
            outputs = names.written_by(mode)
        else:
            outputs = [name for name in names.NAMES if mode == "train" or not self._holds_input_model(name)]
        if version := self.config.export.version:
            outputs = [names.saved_model(version) if name == names.SAVED_MODEL else name for name in outputs]
        elif self._is_used:  # The export will take a version that is free.
            outputs = [name for name in outputs if name != names.SAVED_MODEL]
        if mode == "train" and self.config.model.uses_lora:
            outputs = [*outputs, names.ADAPTER]
        self._refuse(outputs)

    def refuse_foreign_files(self, outputs: Iterable[str]) -> None:
        """Looks again just before a write, since a job may have run for days since it first looked."""
        self._listing = self._list_folder()
        self._refuse(outputs)

    def record(self, written: Entries) -> None:
        """Enters outputs in the stored manifest. Call it before they appear in the folder."""
        always_ours: Entries = {name: {} for name in names.ALWAYS_OURS}
        entries = self._entries | always_ours | written
        self._entries = {
            name: files for name, files in entries.items() if files or not name.endswith(replaced_by(""))
        }
        if self._entries == self._stored:
            return
        wrote = {
            output: {name: checksum._asdict() for name, checksum in files.items()}
            for output, files in self._entries.items()
        }
        text = json.dumps({"format": FORMAT, "wrote": wrote}, indent=2)
        storage.write_bytes(self._path(names.MANIFEST), text.encode())
        self._stored = self._entries

    def save_if_model_is_unlisted(self) -> None:
        """Stores the checksums of a finished run's model, since such a run may write nothing else."""
        if self._is_used and self.files_of(names.MODEL) not in ({}, self._stored_model):
            self._refuse([names.MANIFEST])
            self.record({})

    @contextlib.contextmanager
    def writing(self, name: str, mirror: Path | None = None) -> Iterator[Path]:
        """Yields a local file that becomes the output `name` when the block succeeds.

        If `mirror` is given, the file goes into that local copy of the folder.
        """
        with storage.writing(storage.join(str(mirror or self.folder), name)) as staged:
            yield staged
            if name == names.JOB_FILE:  # This is the first file that a training run writes.
                self.record({output: {} for output in names.TRAINING_STATE})
            elif name in names.CONFIGS:  # A checksum would help to guess a secret in the file.
                self.refuse_foreign_files([name])
                self.record({name: {}})
            else:
                fresh = storage.file_checksum(staged)
                previous = self.prepare_to_replace(name, fresh)
                self.record({name: {name: fresh}, replaced_by(name): previous})

    def prepare_to_replace(self, name: str, fresh: storage.Checksum | None = None) -> Checksums:
        """Refuses a foreign file and backs up an edited one. Returns the entry for the outgoing file."""
        self.refuse_foreign_files([name])
        if not self._exists(name) or (found := storage.checksum(self._path(name))) == fresh:
            return {}
        if self.files_of(name) and found not in _listed_checksums(self._entries, name):
            edits.back_up(self.folder, [name])
        return {name: found}

    def _path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def _list_folder(self) -> list[str]:
        try:
            return storage.list_names(self.folder)
        except OSError as error:
            raise UserError(
                f"Cannot read the output folder {self.folder}: {error.strerror}. "
                "Set Run.output_dir to a folder that can be read and written."
            ) from error

    def _exists(self, name: str) -> bool:
        path = self._path(name)
        return name.partition("/")[0] in self._listing and (storage.exists(path) or os.path.islink(path))

    def _is_up_to_date(self, stored: Entries) -> bool:
        """Whether nobody has added, replaced or damaged a file under our names since the last job."""
        # `rm *` spares the hidden manifest, which must not then claim what is put in the folder next.
        if any(name in stored and name not in self._listing for name in (names.STATUS, names.JOB_FILE)):
            return False
        return all(self._matches_entry(name, stored) for name in names.NAMES if name in self._listing)

    def _matches_entry(self, name: str, stored: Entries) -> bool:
        if name not in stored:
            return False
        if name not in migration.SIGNATURES:  # The user may edit exports and predictions.
            return True
        head = storage.read_head(self._path(name))
        if head and stored[name]:
            return storage.checksum(self._path(name)) in _listed_checksums(stored, name)
        return migration.has_signature(name, head or b"")

    def _holds_input_model(self, name: str) -> bool:
        """Whether the job reads its model from under this name, as with Model.name="model"."""
        model = Path(os.path.realpath(os.path.expanduser(self.config.model.name or "")))
        return names.is_folder(name) and model.is_relative_to(os.path.realpath(self._path(name)))

    def _has_foreign_model(self) -> bool:
        """Whether the user has put another model in the place of ours, whose config has our notes."""
        try:
            return NOTES_KEY not in json.loads(storage.read_head(self._path("model/config.json")) or b"")
        except (ValueError, TypeError):  # A damaged export is ours to repair.
            return False

    def _refuse(self, outputs: Iterable[str]) -> None:
        if foreign := [file for name in sorted(outputs) for file in self._find_foreign(name)]:
            raise UserError(
                f"{self.folder} holds files that this trainer did not write, under names that it uses: "
                f"{', '.join(foreign)}. They are untouched. Move them, or choose another Run.output_dir."
            )

    def _find_foreign(self, name: str) -> list[str]:
        """Returns the foreign files or folders that are in the way of one output."""
        parent = name.partition("/")[0]
        if not self._exists(parent):
            return []
        if not names.is_folder(name):
            return [] if name in self._entries and not storage.is_folder(self._path(name)) else [name]
        for folder in dict.fromkeys([parent, name]):
            if self._exists(folder) and not storage.is_folder(self._path(folder)):
                return [folder]
        # Users may add files to our folders, and we leave those alone.
        if name in self._entries and not (name == names.MODEL and self._has_foreign_model()):
            return []
        files = [f"{name}/{file}" for file in storage.list_files(self._path(name))]
        files = [file for file in files if not storage.is_hidden(file)]
        if name == names.CHECKPOINTS:  # Name each step's folder, and not its files.
            files = sorted({re.sub(r"^([^/]*/[^/]*/).*", r"\1", file) for file in files})
        elif files and name != names.TENSORBOARD:
            files = [f"{name}/"]
        if len(files) > _MAX_LISTED:
            return [*files[:_MAX_LISTED], f"{len(files) - _MAX_LISTED:,} more in {name}/"]
        return files
