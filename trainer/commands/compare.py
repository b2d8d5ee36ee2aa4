"""--mode=compare: several runs' scores, the settings that differ, and a page with their curves."""

import json
import logging
import os
import re
from collections.abc import Callable
from typing import Any

from trainer import storage
from trainer.config import Config
from trainer.config.loading import spelled
from trainer.config.secrets import Secrets
from trainer.errors import UserError
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import parse_lines
from trainer.reports.comparison import (
    SIGNATURE,
    RunRecord,
    comparison_page,
    describe_data_differences,
    differing_settings,
    score_table,
)
from trainer.reports.rendering import shorten
from trainer.storage import output_names as names

logger = logging.getLogger("trainer")

PAGE = "compare.html"
_BINDING = re.compile(r"([\w./]+) = (.*)")
_WIDEST_CELL = 48


def _read_text(folder: str, name: str) -> str:
    path = storage.join(folder, name)
    try:
        return storage.read_bytes(path).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _is_status(record: dict[str, Any]) -> bool:
    has_step = isinstance(record.get("step"), int | None)
    return has_step and isinstance(record.get("evaluation_data"), str | None)


def _is_scores(record: dict[str, Any]) -> bool:
    classes = record.get("per_class") or {}
    has_rows = isinstance(classes, dict) and all(isinstance(row, dict) for row in classes.values())
    return has_rows and isinstance(record.get("examples"), int | float | None)


def _is_job(record: dict[str, Any]) -> bool:
    identity = record.get("identity", {})
    return isinstance(identity, dict) and isinstance(identity.get("Data.train"), str | None)


def _is_metrics_line(line: Any) -> bool:
    if not (isinstance(line, dict) and isinstance(line.get("step"), int)):
        return False
    return all(isinstance(value, int | float | None) for value in line.values())


def _damage_error(folder: str, name: str, cause: object = "its JSON has the wrong shape") -> UserError:
    return UserError(f"{storage.join(folder, name)} is damaged ({cause}).")


def _read_record(folder: str, name: str, has_shape: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    try:
        record = json.loads(_read_text(folder, name) or "{}")
    except (ValueError, RecursionError) as error:
        raise _damage_error(folder, name, error) from error
    if not (isinstance(record, dict) and has_shape(record)):
        raise _damage_error(folder, name)
    return record


def _read_lines(folder: str) -> list[dict[str, Any]]:
    try:
        lines = parse_lines(_read_text(folder, names.METRICS).encode())
    except RecursionError as error:
        raise _damage_error(folder, names.METRICS, error) from error
    if not all(map(_is_metrics_line, lines)):
        raise _damage_error(folder, names.METRICS)
    return lines


def _read_settings(folder: str) -> dict[str, str]:
    """Returns the settings with secrets masked. Loading the file with gin would run its imports."""
    matches = map(_BINDING.fullmatch, _read_text(folder, names.CONFIG).split("\n"))
    statements = {found[1]: found[2] for found in matches if found}
    macros = {name: text for name, text in statements.items() if "." not in name}
    bindings = {name: text for name, text in statements.items() if "." in name}
    return Secrets(bindings, macros).mask(bindings)


def _read_run(name: str) -> RunRecord:
    folder = os.path.expanduser(name)
    storage.refuse_other_schemes(folder)
    settings = _read_settings(folder)
    if "Run.task" not in settings:
        raise UserError(f"{name} is no run's folder: it has no {names.CONFIG} of this trainer's.")
    lines = _read_lines(folder)
    status = _read_record(folder, names.STATUS, _is_status)
    scores = _read_record(folder, names.TRAINING_SCORES, _is_scores)
    scores = scores or _read_record(folder, names.SCORES, _is_scores)
    if not scores:  # An unfinished run has only the evaluations in its metrics.
        latest: dict[str, Any] = next((line for line in reversed(lines) if "eval_loss" in line), {})
        scores = {
            key.removeprefix("eval_"): value for key, value in latest.items() if key.startswith("eval_")
        }
    # A parameter that a config does not name has its default.
    defaults = {parameter: spelled(value) for parameter, value in Config().parameters().items()}
    return RunRecord(
        name,
        str(status.get("state", "unknown")),
        status.get("step"),
        scores,
        defaults | settings,
        lines,
        training_data=_read_record(folder, names.JOB_FILE, _is_job).get("identity", {}).get("Data.train"),
        evaluation_data=status.get("evaluation_data"),
    )


def run(config: Config) -> dict[str, Any]:
    folders = list(dict.fromkeys(config.compare.runs or ()))
    if len(folders) < 2:
        raise UserError("Name two or more run folders, as in: python -m trainer --mode=compare runs/a runs/b")
    runs = [_read_run(name) for name in folders]
    folder = config.run.output_dir or "."
    storage.refuse_other_schemes(folder)
    path = storage.join(folder, PAGE)
    if storage.exists(path) and (storage.is_folder(path) or SIGNATURE not in _read_text(folder, PAGE)):
        raise UserError(
            f"This trainer did not write {path}, so it is untouched. Set Run.output_dir to another folder."
        )
    settings = differing_settings(runs)
    rows = [["", *folders], *([name, *cells] for name, cells in (score_table(runs) | settings).items())]
    console.show_table([[shorten(" ".join(cell.split()), _WIDEST_CELL) for cell in row] for row in rows])
    for warning in describe_data_differences(runs):
        logger.warning(warning)
    storage.write_bytes(path, comparison_page(runs).encode())
    logger.info("Their curves are in %s", path)
    return {"path": path, "scores": {each.name: each.scores for each in runs}, "settings": settings}
