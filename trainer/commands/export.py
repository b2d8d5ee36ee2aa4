"""--mode=export: writes Model.name as a SavedModel in TensorFlow Serving's layout."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

import tensorflow as tf

from trainer.config import Config, Hardware
from trainer.data.split import Split
from trainer.errors import TrainerError, UserError
from trainer.jobs.job import Job
from trainer.jobs.placement import load_whole
from trainer.models.transformer import Transformer
from trainer.outputs import saved_model_versions
from trainer.outputs.workspace import workspace
from trainer.saved_model.checks import check_saved, check_text_signature
from trainer.saved_model.module import TEXT, ServedModel
from trainer.serving.signature import Mismatch
from trainer.storage.scratch import scratch_folder
from trainer.tasks.base import Task
from trainer.tasks.parts import Serving, get_part

logger = logging.getLogger("trainer")


def _save_and_check(
    folder: Path, task: Task, model: Transformer, split: Split | None, with_text: bool
) -> ServedModel:
    served = ServedModel(task, model, with_text)
    served.save(str(folder))
    loaded = tf.saved_model.load(str(folder))
    check_saved(loaded.signatures, task, model, split)
    if served.on_text:
        check_text_signature(loaded.signatures[TEXT], served.on_text, task, model, split)
    return served


def _write_saved_model(folder: Path, task: Task, model: Transformer, split: Split | None) -> ServedModel:
    """If `serving_text` fails, a model that takes token ids is still useful, so it is saved without it."""
    try:
        return _save_and_check(folder, task, model, split, with_text=True)
    except (UserError, Mismatch, tf.errors.OpError) as error:
        if get_part(task, Serving).text_inputs:
            raise
        cause = error
    shutil.rmtree(folder)
    folder.mkdir()
    served = _save_and_check(folder, task, model, split, with_text=False)
    logger.warning("The signature %s is left out. %s", TEXT, cause)
    return served


def _list_tensor_names(signature: Any) -> dict[str, list[str]]:
    inputs = [spec.name for spec in tf.nest.flatten(signature.structured_input_signature) if spec]
    return {"inputs": inputs, "outputs": list(signature.structured_outputs)}


def run(config: Config) -> dict[str, Any]:
    # The graph is traced in float32 on one CPU, so that it runs wherever it is served.
    config = dataclasses.replace(config, hardware=Hardware(strategy="one_device", cpu_replicas=1))
    if config.export.dtype != "float32":
        logger.info("A SavedModel is always float32. Export.dtype is for the model/ that training writes.")
    with workspace(config, "export") as space, tf.device("/device:CPU:0"):
        job = Job(config, None)
        model, _ = load_whole(job, space.runtime)
        named = next((name for name in ("predict", "eval") if getattr(config.data, name)), None)
        split = dataclasses.replace(job.datasets.split(named), name="predict") if named else None
        digest = saved_model_versions.model_digest(job, model)
        name, is_current = saved_model_versions.choose_destination(space, digest)
        # A version that is current stays untouched, but the model is still checked on the given rows.
        staging = scratch_folder() if is_current else space.publishing(name, last=saved_model_versions.GRAPH)
        with staging as folder:
            try:
                served = _write_saved_model(folder, job.task, model, split)
            except Mismatch as error:
                raise TrainerError(f"Nothing was exported. {error}") from error
            saved_model_versions.write_digest(folder, digest)
        logger.info(
            "Checked. %s already holds this model." if is_current else "Checked and wrote %s",
            space.path(name),
        )
        tensors = {signature: _list_tensor_names(traced) for signature, traced in served.traced.items()}
        for signature in ("serving_default", TEXT):
            if signature in tensors:
                logger.info("%s: %s -> %s", signature, *map(", ".join, tensors[signature].values()))
        return {"path": space.path(name), **tensors["serving_default"], "signatures": list(tensors)}
