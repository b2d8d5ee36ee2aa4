"""Whose files an output folder holds. Asked before anything is written there, the lock included."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from trainer import storage
from trainer.checkpoints.format import MARKER, SHARD
from trainer.config import Config
from trainer.errors import UserError
from trainer.hub.pretrained import NOTES_KEY
from trainer.migrations import outputs as migration
from trainer.monitoring.metrics_writer import OWN_EVENTS
from trainer.outputs import manifest
from trainer.outputs import names as outputs
from trainer.outputs.export_damage import is_well_formed

_MOST_NAMED = 8  # within one folder
_IN_THE_LEDGER = (outputs.MODEL, outputs.ADAPTER, outputs.SAVED_MODEL, outputs.PREDICTIONS)
# These prove themselves. The other signatures are weak, or are of files that people copy.
_UNMISTAKABLE = (
    outputs.JOB_FILE,
    outputs.STATUS,
    outputs.METRICS,
    outputs.PLAN,
    outputs.LEASE,
    outputs.LEDGER,
)


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class Ownership:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = config.required("Run.output_dir")
        storage.refuse_other_schemes(self.folder)
        self._names = self._listed()
        status = self._head(outputs.STATUS) if self._is_signed(outputs.STATUS) else None
        self.is_training_run = self._is_signed(outputs.JOB_FILE) or b'"total_steps"' in (status or b"")
        # A job that was killed at once has left no more than its claim, or that and its config.
        claimed = self._is_signed(outputs.LEASE) or (
            outputs.LOCK in self._names and self._is_signed(outputs.CONFIG)
        )
        self.is_ours = self.is_training_run or status is not None or claimed
        # `rm *` spares the ledger, which must then not vouch for what is put there next.
        self._stored = manifest.read(self.folder) if self.is_ours and self._has_ledger() else None
        self._recorded: dict[str, manifest.Files] = {}
        if self.is_ours:
            self._recorded = migration.complete_ledger(
                self.folder, self._stored, self.is_training_run, is_well_formed
            )

    def refuse_strangers(self, mode: str) -> None:
        """In a folder of ours only what this mode writes is in the way, so a stray file stops no resume."""
        if self.is_ours:
            names = outputs.written_by(mode)
        else:
            names = [name for name in outputs.NAMES if mode == "train" or not self._holds_the_model(name)]
        if version := self.config.export.version:
            names = [outputs.saved_model(version) if name == outputs.SAVED_MODEL else name for name in names]
        elif self.is_ours:  # The export takes a version that is free.
            names = [name for name in names if name != outputs.SAVED_MODEL]
        if mode == "train" and self.config.model.uses_lora:
            names = [*names, outputs.ADAPTER]
        self.refuse_strangers_under(names)

    def refuse_strangers_under(self, names: Iterable[str]) -> None:
        self._names = self._listed()
        strangers = [stranger for name in sorted(names) for stranger in self._strangers(name)]
        if not strangers:
            return
        listed = ", ".join(strangers)
        raise UserError(
            f"{self.folder} holds files that this trainer did not write, under names that it uses: {listed}. "
            "They are untouched. Move them, or choose another Run.output_dir."
        )

    def files_of(self, name: str) -> manifest.Files:
        """As we last wrote that output."""
        return self._recorded.get(name, {})

    def record(self, written: dict[str, manifest.Files]) -> None:
        """Call this before the outputs appear, or a kill would leave them looking like someone else's."""
        self._names = self._listed()
        known = dict.fromkeys([*_IN_THE_LEDGER, *filter(outputs.is_saved_model, self._recorded)])
        standing = [name for name in known if self._exists(name) and not self._strangers(name)]
        entries = {name: self.files_of(name) for name in standing}
        entries |= {name: self.files_of(name) for name in map(manifest.replaced_by, standing)}
        entries = {name: files for name, files in (entries | written).items() if files or name in standing}
        if entries != self._stored:
            manifest.write(self.folder, entries)
        self._stored = self._recorded = entries
        self.is_ours = True

    def store_ledger(self) -> None:
        """Writes down what a ledger that was absent or incomplete has been found to lack."""
        if self._recorded and self._recorded != self._stored:
            self.refuse_strangers_under([outputs.LEDGER])
            self.record({})

    def _path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def _listed(self) -> list[str]:
        try:
            return storage.list_names(self.folder)
        except OSError as error:
            raise UserError(
                f"Cannot read the output folder {self.folder}: {error.strerror}. "
                "Set Run.output_dir to a folder that can be read and written."
            ) from error

    def _head(self, name: str) -> bytes | None:
        return storage.read_head(self._path(name)) if name.partition("/")[0] in self._names else None

    def _is_signed(self, name: str) -> bool:
        head = self._head(name) or b""
        return all(words in head for words in outputs.SIGNATURES[name])

    def _has_ledger(self) -> bool:
        return self._head(outputs.LEDGER) is not None

    def _exists(self, name: str) -> bool:
        path = self._path(name)
        return name.partition("/")[0] in self._names and (storage.exists(path) or os.path.islink(path))

    def _holds_the_model(self, name: str) -> bool:
        """Whether the job reads its model from under this name, as with Model.name="model"."""
        model = PurePosixPath(os.path.realpath(os.path.expanduser(self.config.model.name or "")))
        return outputs.is_folder(name) and model.is_relative_to(os.path.realpath(self._path(name)))

    def _strangers(self, name: str) -> list[str]:
        parent = name.partition("/")[0]
        if not self._exists(parent):
            return []
        if not outputs.is_folder(name):
            return [] if self._is_own_file(name) else [name]
        for folder in dict.fromkeys([parent, name]):
            if self._exists(folder) and not storage.is_folder(self._path(folder)):
                return [folder]
        if name in (outputs.CHECKPOINTS, outputs.TENSORBOARD):
            return self._strangers_beside_ours(name)
        if all(map(_is_hidden, storage.list_files(self._path(name)))) or self._is_own_export(name):
            return []
        return [f"{name}/"]

    def _is_own_file(self, name: str) -> bool:
        if name == outputs.PREDICTIONS:
            return name in self._recorded and not storage.is_folder(self._path(name))
        head = self._head(name)
        if head is None:
            return not self._exists(name)  # a live run's lease may have gone since the listing
        if name == outputs.LOCK:
            return not head
        if self._is_signed(name):
            return self.is_ours or name in _UNMISTAKABLE
        return self._is_damaged(name, head)

    def _is_damaged(self, name: str, head: bytes) -> bool:
        """Whether a file with no signature is ours all the same, cut short by a kill or a full disk."""
        if name == outputs.METRICS and head.startswith(b'{"step": ') and b"\n" not in head:
            return self.is_training_run
        if name in (outputs.STATUS, outputs.JOB_FILE) and not _is_json(head):
            return self.is_training_run
        if name == outputs.LEDGER and not _is_json(head):
            return self.is_ours
        return self.is_ours and not head.strip(b"\0")

    def _is_own_export(self, name: str) -> bool:
        config = self._head(f"{name}/config.json") if name == outputs.MODEL else None
        if config and _is_json(config):
            if f'"{NOTES_KEY}"'.encode() not in config:
                return False
            if not self.is_ours:  # A copy of an export is in nobody's way. Training itself refuses it.
                return True
        return name in self._recorded

    def _strangers_beside_ours(self, name: str) -> list[str]:
        """A training run passes over what others add to these folders. A new one does not move in."""
        if self.is_training_run:
            return []
        files = [f"{name}/{file}" for file in storage.list_files(self._path(name)) if not _is_hidden(file)]
        if name == outputs.TENSORBOARD:
            strangers = [file for file in files if not self._is_own_event_file(file)]
        else:
            others = (file for file in files if not self._is_own_checkpoint_file(file))
            strangers = sorted({re.sub(r"^([^/]*/[^/]*/).*", r"\1", file) for file in others})
        if len(strangers) > _MOST_NAMED:
            return [*strangers[:_MOST_NAMED], f"{len(strangers) - _MOST_NAMED:,} more in {name}/"]
        return strangers

    def _is_own_event_file(self, name: str) -> bool:
        named_so = OWN_EVENTS.fullmatch(name.removeprefix(f"{outputs.TENSORBOARD}/"))
        return bool(named_so) and b"brain.Event:2" in (self._head(name) or b"")

    def _is_own_checkpoint_file(self, name: str) -> bool:
        step, _, file = name.rpartition("/")
        is_shard = bool(SHARD.fullmatch(file))
        if is_shard and self.is_ours:  # On gs:// a first save may arrive before job.json does.
            return True
        if not (is_shard or file == MARKER):
            return False
        marker = self._head(f"{step}/{MARKER}") or b""
        return b'"format_version"' in marker and b'"pinned"' in marker
