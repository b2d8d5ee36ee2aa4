"""What a job leaves for people: the model with its card, the scores and the report."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer import reports, storage
from trainer.commands import outputs
from trainer.commands.workspace import Workspace
from trainer.config import Config
from trainer.gin_config import resolved_text, spelled
from trainer.hub.adapters.applying import MERGED
from trainer.hub.adapters.reading import CONFIG as ADAPTER_CONFIG
from trainer.hub.adapters.writing import write_adapter
from trainer.hub.export import Export, write_json, write_model
from trainer.monitoring import console
from trainer.monitoring.journal import read_json, read_lines
from trainer.runs.session import Session
from trainer.tasks.base import Scores

logger = logging.getLogger("trainer")

_BEAR_ON_PREDICTIONS = (
    "Data.text_column",
    "Data.pair_column",
    "QuestionAnswering.",
    "Embedding.prompt",
    "Run.seed",
)


def _keep(space: Workspace, name: str, folder: Path, edited: Mapping[str, Sequence[str]]) -> None:
    for file in edited.get(name, ()):
        with storage.reading(storage.join(space.path(name), file)) as found:
            shutil.copyfile(found, folder / file)


def _for_predicting(config: Config) -> dict[str, Any]:
    """The settings that the user changed and that `trainer.load` needs, since it has no gin file."""
    defaults = Config().parameters()
    return {
        name: value
        for name, value in config.parameters().items()
        if name.startswith(_BEAR_ON_PREDICTIONS) and value != defaults[name]
    }


def export_model(
    space: Workspace,
    session: Session,
    scores: Scores | None,
    edited: Mapping[str, Sequence[str]],
    exact: Mapping[str, np.ndarray],
) -> None:
    """Each folder's `edited` files stay as the user has made them. `exact` has the weights by path."""
    job = session.job
    config = space.config
    notes = job.task.exported_notes() | {
        "task": job.task.name,
        "max_length": job.task.encoder.max_length,
        "prefix": config.data.prefix,
        "head_hidden_size": job.head_hidden_size,
        "keras_model": bool(config.model.keras_model),
        "settings": _for_predicting(config),
    }
    settings = {
        name: spelled(value) if callable(value) else value
        for name, value in config.parameters().items()
        if value is not None and name.startswith(("Optimizer.", "Model.", "Run.seed", "Training.batch_size"))
    }
    merged = job.source.notes.get(MERGED, [])
    if session.model.tuning.lora:
        with space.publishing(outputs.ADAPTER, last=ADAPTER_CONFIG) as folder:
            export = Export(session.weights, exact)
            own_config = export.own_config(job.task.exported_config(), notes)
            merged = [*merged, write_adapter(folder, export, own_config, job.task.generation_config())]
            _keep(space, outputs.ADAPTER, folder, edited)
    if merged:
        notes[MERGED] = merged
    with space.publishing(outputs.MODEL, last="config.json") as folder:
        remarks = write_model(folder, session.weights, job.task.exported_config(), notes, exact)
        if generation := job.task.generation_config():
            write_json(folder / "generation_config.json", generation)
        for name, content in job.task.exported_files().items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_json(folder / name, content)
        card = reports.model_card(
            base_model=job.source.name,
            task=job.task.name,
            data={each.split.name: each.describe() for each in (session.train, session.evaluation) if each},
            settings=settings | {"steps": session.total_steps, "precision": space.runtime.precision},
            scores=scores.metrics if scores else None,
            notes=remarks,
        )
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
        _keep(space, outputs.MODEL, folder, edited)
    for remark in remarks:
        logger.warning(remark)


def training_scores(space: Workspace) -> dict[str, Any]:
    """Those of the run's exported model. Empty if it had no evaluation data."""
    if not space.local:
        return {}
    if scores := read_json(space.local / outputs.TRAINING_SCORES):
        return scores
    # The first release kept them only in eval.json, which a later evaluation may have replaced.
    latest = read_json(space.local / outputs.SCORES)
    logged = (line.get("eval_loss") for line in read_lines(space.local / outputs.METRICS))
    loss = latest.get("loss")
    is_trainings = loss is not None and any(math.isclose(loss, each or 0, rel_tol=1e-5) for each in logged)
    return latest if is_trainings else {}


def keep_training_scores(space: Workspace) -> None:
    """Before eval.json is replaced in a training run's folder, which the first release may have written."""
    scores = training_scores(space)
    if scores and space.local and not (space.local / outputs.TRAINING_SCORES).exists():
        space.write(outputs.TRAINING_SCORES, scores)


def write_training_scores(space: Workspace, scores: Scores | None) -> None:
    space.refuse_strangers(outputs.TRAINING_SCORES)
    if scores:
        space.write(outputs.TRAINING_SCORES, scores.metrics)
    elif space.local:  # any that are there are of earlier weights
        (space.local / outputs.TRAINING_SCORES).unlink(missing_ok=True)


def write_scores(space: Workspace, scores: Scores) -> None:
    space.refuse_strangers(outputs.SCORES)
    space.write(outputs.SCORES, scores.metrics)
    console.show_scores(scores.metrics)


def report(
    space: Workspace, overview: dict[str, str], lines: list[dict[str, Any]], scores: Scores | None
) -> None:
    if scores:
        write_scores(space, scores)
    page = reports.run_report(
        title=space.config.required("Run.output_dir"),
        summary=overview,
        metrics=lines,
        scores=scores.metrics if scores else None,
        mistakes=scores.mistakes if scores else [],
        config_text=resolved_text(space.config),
    )
    space.refuse_strangers(outputs.REPORT)
    space.write(outputs.REPORT, page)
