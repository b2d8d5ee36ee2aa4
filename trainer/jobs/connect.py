"""Connects a job to its devices, after the two things that must come first: precision and kernel check."""

import contextlib
import json

from trainer import storage
from trainer.config import Config
from trainer.errors import UserError
from trainer.hub.adapters.reading import open_adapter
from trainer.hub.commits import list_models, parameters_in_use, with_commits
from trainer.hub.files import lookup
from trainer.hub.local_paths import resolve_alias
from trainer.hub.pretrained import NOTES_KEY, range_need
from trainer.jobs import COMMITS
from trainer.planning.kernels import check
from trainer.runtime.devices import Runtime, connect
from trainer.runtime.precision import RangeNeed, choose_precision
from trainer.storage.output_names import JOB_FILE


def connect_job(config: Config, mode: str) -> Runtime:
    """Every mode that runs a model connects through this, so that all choose the same precision."""
    hardware = config.hardware
    cards = check.usable_cards(hardware)
    if not cards:
        return connect(hardware)
    need = job_range_need(config, mode)
    capability = min(card.capability for card in cards)
    # The check needs the cards' memory, which TensorFlow takes when it connects.
    check.check_kernel_support(hardware, choose_precision(hardware, "GPU", capability, need).name)
    return connect(hardware, need)


def job_range_need(config: Config, mode: str) -> RangeNeed:
    """The greatest need among the models that this mode runs, where the precision is left to us."""
    if config.hardware.precision != "auto":
        return RangeNeed.NONE
    need = RangeNeed.NONE
    # The job opens each model again later. It then reports a bad one in context, and to all workers.
    with contextlib.suppress(UserError):
        for name, revision in _list_checkpoints(config, mode):
            need = max(need, range_need(name, revision))
    return need


def _list_checkpoints(config: Config, mode: str) -> list[tuple[str, str | None]]:
    """Each one's name and revision. An adapter's base is Model.name."""
    if mode == "train" and config.run.output_dir:
        config = with_commits(config, _read_recorded_commits(config))
    model = config.model
    stored = lookup.stored_config(config.required("Model.name"), model.revision)
    unused = ["Model.adapter"]
    if stored.get("model_type") == "encoder-decoder":
        unused.append("Model.decoder_name")
    values = config.parameters()
    models = [each for each in list_models(config, mode) if each[0] not in unused]
    checkpoints = [(values[name], values[revision]) for name, revision in models]
    for parameter in parameters_in_use(config, mode):
        if mode != "eval" or values[parameter] or parameter.startswith("Model."):
            continue
        # An export remembers the frozen model that it was trained with, such as DPO's reference.
        if model.adapter:
            stored |= open_adapter(model.adapter, model.adapter_revision).notes.get("config", {})
        if recorded := stored.get(NOTES_KEY, {}).get(parameter.partition(".")[2]):
            export = model.adapter or config.required("Model.name")
            checkpoints.append((resolve_alias(recorded["name"], export, parameter), recorded["revision"]))
    return checkpoints


def _read_recorded_commits(config: Config) -> dict[str, str]:
    """A run that resumes keeps its commits, whatever has been pushed to the hub since."""
    path = storage.join(config.required("Run.output_dir"), JOB_FILE)
    with contextlib.suppress(OSError, ValueError):  # A new run has no such file, and a damaged one is mended.
        return json.loads(storage.read_bytes(path)).get(COMMITS, {})
    return {}
