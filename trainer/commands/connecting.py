"""Connects a job to its devices, after the two things that must come first: precision and kernel check."""

import contextlib
import dataclasses
import json

from trainer import storage
from trainer.commands import outputs
from trainer.config import Config, Model
from trainer.errors import UserError
from trainer.hub import files
from trainer.hub.adapters.reading import open_adapter
from trainer.hub.pretrained import NOTES_KEY
from trainer.hub.range_need import range_need
from trainer.planning import kernel_check
from trainer.runtime.devices import Runtime, connect
from trainer.runtime.precision import RangeNeed, choose_precision


def connect_job(config: Config, mode: str) -> Runtime:
    """Every mode that runs a model connects through this, so that all choose the same precision."""
    hardware = config.hardware
    cards = kernel_check.usable_cards(hardware)
    if not cards:
        return connect(hardware)
    need = job_range_need(config, mode)
    capability = min(card.capability for card in cards)
    # The check needs the cards' memory, which TensorFlow takes when it connects.
    kernel_check.verdict(hardware, choose_precision(hardware, "GPU", capability, need).name)
    return connect(hardware, need)


def job_range_need(config: Config, mode: str) -> RangeNeed:
    """The greatest need among the models that this mode runs, where the precision is left to us."""
    if config.hardware.precision != "auto":
        return RangeNeed.NONE
    need = RangeNeed.NONE
    # The job opens each model again later. It then reports a bad one in context, and to all workers.
    with contextlib.suppress(UserError):
        for name, revision in _checkpoints(config, mode):
            need = max(need, range_need(name, revision))
    return need


def _checkpoints(config: Config, mode: str) -> list[tuple[str, str | None]]:
    """Each one's name and revision. An adapter's base is Model.name."""
    model = _as_pinned(config) if mode == "train" and config.run.output_dir else config.model
    name = config.required("Model.name")
    checkpoints = [(name, model.revision)]
    stored = files.stored_config(name, model.revision)
    if model.decoder_name and stored.get("model_type") != "encoder-decoder":
        checkpoints.append((model.decoder_name, model.decoder_revision))
    if mode == "predict":
        return checkpoints
    if mode != "eval" and config.distillation.teacher:
        checkpoints.append((config.distillation.teacher, None))
    if config.run.task != "preference":
        return checkpoints
    if config.preference.reference:
        checkpoints.append((config.preference.reference, None))
    elif mode == "eval":
        of_adapter = open_adapter(model.adapter).notes.get("config", {}) if model.adapter else {}
        if recorded := (stored | of_adapter).get(NOTES_KEY, {}).get("reference"):
            checkpoints.append((recorded["name"], recorded["revision"]))
    return checkpoints


def _as_pinned(config: Config) -> Model:
    """A run that resumes keeps its commits, whatever has been pushed to the hub since."""
    path = storage.join(config.required("Run.output_dir"), outputs.JOB_FILE)
    commits = {}
    with contextlib.suppress(OSError, ValueError):  # A new run has no such file, and a damaged one is mended.
        commits = json.loads(storage.read_bytes(path)).get(outputs.COMMITS, {})
    model = config.model

    def pinned(name: str | None, revision: str | None) -> str | None:
        return commits.get(outputs.commit_key(name, revision), revision)

    return dataclasses.replace(
        model,
        revision=pinned(model.name, model.revision),
        decoder_revision=pinned(model.decoder_name, model.decoder_revision),
    )
