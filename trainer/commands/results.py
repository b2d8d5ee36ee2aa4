"""What a job leaves for people: the model with its card, the scores and the report."""

import logging
from typing import Any

from trainer import reports, storage
from trainer.commands.workspace import Workspace
from trainer.engine import console
from trainer.engine.session import Session
from trainer.gin_config import resolved_text, spelled
from trainer.hub.export import write_json, write_model
from trainer.tasks.base import Scores

logger = logging.getLogger("trainer")


def export_model(space: Workspace, session: Session, scores: Scores | None) -> None:
    job, config = session.job, space.config
    notes = job.task.exported_notes() | {
        "task": job.task.name,
        "max_length": job.task.encoder.max_length,
        "prefix": config.data.prefix,
        "head_hidden_size": job.head_hidden_size,
        "keras_model": bool(config.model.keras_model),
    }
    settings = {
        name: spelled(value) if callable(value) else value
        for name, value in config.parameters().items()
        if value is not None and name.startswith(("Optimizer.", "Model.", "Run.seed", "Training.batch_size"))
    }
    with storage.publishing(space.path("model"), last="config.json") as folder:
        remarks = write_model(folder, session.weights, job.task.exported_config(), notes)
        if generation := job.task.generation_config():
            write_json(folder / "generation_config.json", generation)
        card = reports.model_card(
            base_model=job.source.name,
            task=job.task.name,
            data={each.split.name: each.describe() for each in (session.train, session.evaluation) if each},
            settings=settings | {"steps": session.total_steps, "precision": space.runtime.precision},
            scores=scores.metrics if scores else None,
            notes=remarks,
        )
        (folder / "README.md").write_text(card, encoding="utf-8", errors="replace")
    for remark in remarks:
        logger.warning(remark)


def write_scores(space: Workspace, scores: Scores) -> None:
    space.write("eval.json", scores.metrics)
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
    space.write("report.html", page)
