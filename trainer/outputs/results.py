"""What a job leaves for people: the model with its card, the scores and the report."""

import dataclasses
import functools
import json
import logging
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.config.loading import find_secrets, masked_text
from trainer.data.dataset import Dataset
from trainer.hub import local_paths
from trainer.hub.adapters.applying import MERGED, TRAINED_SINCE_MERGE
from trainer.hub.adapters.reading import CONFIG as ADAPTER_CONFIG
from trainer.hub.adapters.writing import write_adapter
from trainer.hub.export import Export, write_model
from trainer.hub.files.json_files import write_json
from trainer.hub.pretrained import exported_dtype
from trainer.hub.sentence_transformers.layers import write_layer_weights
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import read_json
from trainer.outputs import manifest
from trainer.outputs.edits import CONFIG, compare_export
from trainer.outputs.model_card import render_card
from trainer.outputs.workspace import Workspace
from trainer.parallel.full_tensors import FullTensor
from trainer.redaction import mask_known
from trainer.reports.run import RunReport, run_report
from trainer.storage import output_names as names
from trainer.tasks.base import Scores
from trainer.tasks.parts import Exporting, get_part

logger = logging.getLogger("trainer")


def exports_are_intact(space: Workspace) -> bool:
    """Whether a finished run's model/, and its adapter/ if it has one, need not be written again."""
    assert space.manifest
    is_intact = bool(space.manifest.files_of(names.MODEL))
    for name in (names.MODEL, names.ADAPTER):
        folder = space.path(name)
        written = space.manifest.files_of(name)
        changes = compare_export(folder, written, space.manifest.files_of(manifest.replaced_by(name)))
        if edited := ", ".join(changes.edited):
            logger.warning("These files in %s have been edited, and stay so: %s", folder, edited)
        if damaged := ", ".join(changes.damaged):
            logger.warning("%s is exported again, as these are missing or damaged: %s", folder, damaged)
            is_intact = False
    return is_intact


def read_model_dtype(space: Workspace) -> str:
    """The Export.dtype that an intact model/ was written with."""
    return exported_dtype(json.loads(storage.read_bytes(storage.join(space.path(names.MODEL), CONFIG))))


def _alias_local_models(space: Workspace, reference: dict[str, Any]) -> dict[str, Any]:
    """Replaces local paths with aliases for the export. The run's folder keeps the real paths."""
    paths: dict[str, str] = {}
    aliases = {key: local_paths.make_alias(reference.get(key), paths) for key in ("name", "adapter")}
    if paths:
        storage.write_bytes(space.path(local_paths.PATHS_FILE), json.dumps(paths, indent=2).encode())
    return reference | aliases


def record_evaluation_data(space: Workspace, dataset: Dataset | None) -> None:
    """Stores the data's fingerprint, so that `compare` can tell whether two runs scored the same rows."""
    data = space.config.data
    share = "" if data.eval else f" at a share of {data.eval_share}"
    space.status.update(evaluation_data=dataset.fingerprint + share if dataset else None)


def _write_task_files(folder: Path, task: Exporting, export: Export) -> None:
    for name, content in task.exported_files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_json(folder / name, content)
    write_layer_weights(folder, export)


def export_model(space: Workspace, session: Session, scores: Scores | None, full_tensor: FullTensor) -> None:
    """Writes model/, and adapter/ for a LoRA run. An adapter is always float32."""
    job = session.job
    task = get_part(job.task, Exporting)
    config = space.config
    notes: dict[str, Any] = {
        "task": job.task.name,
        "max_length": job.task.encoder.max_length,
        "prefix": config.data.prefix,
        "head_hidden_size": job.head_hidden_size,
        "keras_model": bool(config.model.keras_model),
        "settings": config.changed_parameters_that("affect_predictions"),
    } | task.exported_notes()
    if "reference" in notes:
        notes["reference"] = _alias_local_models(space, notes["reference"])
    merged = job.source.notes.get(MERGED, [])
    if session.model.tuning.lora:
        with space.publishing(names.ADAPTER, last=ADAPTER_CONFIG) as folder:
            export = Export(session.weights, full_tensor)
            own_config = export.own_config(task.exported_config(), notes)
            merged = [*merged, write_adapter(folder, export, own_config, task.generation_config())]
            _write_task_files(folder, task, export)
            local_paths.remove_from_configs(folder)
    if merged:
        notes[MERGED] = merged
    if merged and not session.model.tuning.lora:
        notes[TRAINED_SINCE_MERGE] = True
    with space.publishing(names.MODEL, last=CONFIG) as folder:
        export = Export(session.weights, full_tensor, config.export.dtype)
        offload = functools.partial(storage.offload, folder, destination=space.path(names.MODEL))
        warnings = write_model(folder, export, task.exported_config(), notes, on_shard=offload)
        if generation := task.generation_config():
            write_json(folder / "generation_config.json", generation)
        _write_task_files(folder, task, export)
        card = render_card(config, session, scores, warnings)
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        local_paths.remove_from_configs(folder)
    record_evaluation_data(space, session.evaluation)
    for warning in warnings:
        logger.warning(warning)


def read_training_scores(space: Workspace) -> dict[str, Any]:
    """Returns the scores of the run's exported model, which are empty if it had no evaluation data."""
    return read_json(space.local / names.TRAINING_SCORES) if space.local else {}


def write_training_scores(space: Workspace, scores: Scores | None) -> None:
    if scores:
        space.write(names.TRAINING_SCORES, scores.metrics)
    elif space.manifest and space.local:  # Any scores in the folder are of earlier weights.
        space.manifest.prepare_to_replace(names.TRAINING_SCORES)
        (space.local / names.TRAINING_SCORES).unlink(missing_ok=True)


def write_scores(space: Workspace, scores: Scores) -> None:
    space.write(names.SCORES, scores.metrics)
    console.show_scores(scores.metrics)
    for note in scores.notes:
        logger.info("%s", note)


def describe_run(overview: dict[str, str], scores: Scores | None) -> RunReport:
    if not scores:
        return RunReport(overview)
    return RunReport(overview, scores.metrics, scores.mistakes, scores.samples, list(scores.notes))


def write_report(space: Workspace, report: RunReport) -> None:
    secrets = find_secrets(space.config).values
    summary = {name: mask_known(text, secrets) for name, text in report.summary.items()}
    title = space.config.required("Run.output_dir")
    space.write(
        names.REPORT,
        run_report(title, dataclasses.replace(report, summary=summary), masked_text(space.config)),
    )
