"""Which folder under saved_model/ an export goes to. A version that may be served is never replaced."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from trainer import storage
from trainer.config.loading import bindings_of_the_job, spelled
from trainer.errors import UserError
from trainer.hub.files.json_files import write_json
from trainer.jobs.job import Job
from trainer.jobs.task_code import code_digest
from trainer.models.transformer import Transformer
from trainer.outputs.edits import compare_export
from trainer.outputs.workspace import Workspace
from trainer.storage import output_names as names
from trainer.storage.checksums import digest
from trainer.tasks.parts import Exporting, get_part

GRAPH = "saved_model.pb"
_NOTES = "assets.extra/tf_trainer.json"  # TensorFlow leaves that folder to other tools.
# These say where files are or how to train, so they do not bear on what is served.
_IRRELEVANT = (
    *("Run.output_dir", "Run.callbacks", "Run.profile_steps"),
    *("Model.name", "Model.adapter", "Model.revision"),
    *("Data.train", "Data.eval", "Data.predict", "Data.mixture"),
    *("Training.", "Optimizer.", "Hardware.", "Checkpoints.", "Export.", "Compare."),
)


class Destination(NamedTuple):
    name: str
    is_current: bool  # It already holds an intact copy of this model.


def model_digest(job: Job, model: Transformer) -> str:
    """Hashes all that a SavedModel's outputs depend on, since its own bytes differ with each export."""
    weights = hashlib.sha256()
    for parameter in model.held:
        weights.update(tf.convert_to_tensor(parameter).numpy().tobytes())
    task = job.task
    exporting = get_part(task, Exporting)
    settings = job.config.parameters().items()
    return digest(
        [
            weights.hexdigest(),
            [job.source.stored_config, job.source.tokenizer_digest, job.source.generation],
            [exporting.exported_config(), exporting.exported_files(), task.encoder.max_length],
            {name: spelled(value) for name, value in settings if not name.startswith(_IRRELEVANT)},
            bindings_of_the_job(job.config),
            code_digest(task) or uuid.uuid4().hex,
        ]
    )


def write_digest(folder: Path, model: str) -> None:
    (folder / _NOTES).parent.mkdir(exist_ok=True)
    write_json(folder / _NOTES, {"digest": model})


def _read_digest(folder: str) -> str | None:
    try:
        return json.loads(storage.read_bytes(storage.join(folder, _NOTES)))["digest"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None


def _as_destination(space: Workspace, version: int, model: str) -> Destination | None:
    """Returns None if the version is taken by another model."""
    assert space.manifest
    name = names.saved_model(version)
    folder = space.path(name)
    written = space.manifest.files_of(name)
    has_graph = storage.exists(storage.join(folder, GRAPH))
    if has_graph and _read_digest(folder) == model:
        return Destination(name, is_current=not compare_export(folder, written).damaged)
    is_unfinished = bool(written) and not has_graph  # A kill cut its upload short, so nothing serves it.
    is_free = not storage.exists(folder) or (storage.is_folder(folder) and not storage.list_files(folder))
    return Destination(name, is_current=False) if is_free or is_unfinished else None


def choose_destination(space: Workspace, model: str) -> Destination:
    """`model` is the model's digest. A server loads the highest version, so only that one is reused."""
    versions = storage.list_names(space.path(names.SAVED_MODELS))
    highest = max((int(name) for name in versions if name.isdecimal()), default=1)
    wanted = space.config.export.version
    if destination := _as_destination(space, wanted or highest, model):
        return destination
    if wanted:
        raise UserError(
            f"{space.path(names.saved_model(wanted))} holds another model, which may be in use. "
            f"Set Export.version to None or {highest + 1}, or remove that folder."
        )
    return Destination(names.saved_model(highest + 1), is_current=False)
