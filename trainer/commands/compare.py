"""--mode=compare: several runs' scores, the settings that differ, and a page with their curves."""

import json
import logging
import os
import re
from collections.abc import Callable
from typing import Any

from trainer import reports, storage
from trainer.config import Config
from trainer.config.loading import spelled
from trainer.config.secrets import Secrets
from trainer.errors import UserError
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import parsed_lines
from trainer.outputs import names as outputs
from trainer.reports.comparison import (
    SIGNATURE,
    Compared,
    describe_data_differences,
    differing_settings,
    score_table,
)
from trainer.reports.rendering import shorten

logger = logging.getLogger("trainer")

PAGE = "compare.html"
_BINDING = re.compile(r"([\w./]+) = (.*)")
_WIDEST_CELL = 48


def _text(folder: str, name: str) -> str:
    path = storage.join(folder, name)
    try:
        return storage.read_bytes(path).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""
    except (PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _is_status(record: dict[str, Any]) -> bool:
    return isinstance(record.get("step"), int | None) and isinstance(
        record.get("evaluation_data"), str | None
    )


def _is_scores(record: dict[str, Any]) -> bool:
    classes = record.get("per_class") or {}
    has_rows = isinstance(classes, dict) and all(isinstance(row, dict) for row in classes.values())
    return has_rows and isinstance(record.get("examples"), int | float | None)


def _is_job(record: dict[str, Any]) -> bool:
    identity = record.get("identity", {})
    return isinstance(identity, dict) and isinstance(identity.get("Data.train"), str | None)


def _is_line(line: Any) -> bool:
    if not (isinstance(line, dict) and isinstance(line.get("step"), int)):
        return False
    return all(isinstance(value, int | float | None) for value in line.values())


def _damaged(folder: str, name: str, cause: object = "its JSON has the wrong shape") -> UserError:
    return UserError(f"{storage.join(folder, name)} is damaged ({cause}).")


def _record(folder: str, name: str, has_shape: Callable[[dict[str, Any]], bool]) -> dict[str, Any]:
    try:
        record = json.loads(_text(folder, name) or "{}")
    except (ValueError, RecursionError) as error:
        raise _damaged(folder, name, error) from error
    if not (isinstance(record, dict) and has_shape(record)):
        raise _damaged(folder, name)
    return record


def _read_lines(folder: str) -> list[dict[str, Any]]:
    try:
        lines = parsed_lines(_text(folder, outputs.METRICS).encode())
    except RecursionError as error:
        raise _damaged(folder, outputs.METRICS, error) from error
    if not all(map(_is_line, lines)):
        raise _damaged(folder, outputs.METRICS)
    return lines


def _read_settings(folder: str) -> dict[str, str]:
    """With secrets masked. The file is read as text, since loading it would run its imports."""
    matches = map(_BINDING.fullmatch, _text(folder, outputs.CONFIG).split("\n"))
    statements = {found[1]: found[2] for found in matches if found}
    macros = {name: text for name, text in statements.items() if "." not in name}
    bindings = {name: text for name, text in statements.items() if "." in name}
    return Secrets(bindings, macros).mask(bindings)


def _read(name: str) -> Compared:
    folder = os.path.expanduser(name)
    storage.refuse_other_schemes(folder)
    settings = _read_settings(folder)
    if "Run.task" not in settings:
        raise UserError(f"{name} is no run's folder: it has no {outputs.CONFIG} of this trainer's.")
    lines = _read_lines(folder)
    status = _record(folder, outputs.STATUS, _is_status)
    scores = _record(folder, outputs.TRAINING_SCORES, _is_scores) or _record(
        folder, outputs.SCORES, _is_scores
    )
    if not scores:  # a run that has not finished may have been evaluated on the way
        latest: dict[str, Any] = next((line for line in reversed(lines) if "eval_loss" in line), {})
        scores = {
            key.removeprefix("eval_"): value for key, value in latest.items() if key.startswith("eval_")
        }
    # A parameter that a config does not name has its default.
    defaults = {parameter: spelled(value) for parameter, value in Config().parameters().items()}
    return Compared(
        name,
        str(status.get("state", "unknown")),
        status.get("step"),
        scores,
        defaults | settings,
        lines,
        training_data=_record(folder, outputs.JOB_FILE, _is_job).get("identity", {}).get("Data.train"),
        evaluation_data=status.get("evaluation_data"),
    )


def run(config: Config) -> dict[str, Any]:
    names = list(dict.fromkeys(config.compare.runs or ()))
    if len(names) < 2:
        raise UserError("Name two or more run folders, as in: python -m trainer --mode=compare runs/a runs/b")
    runs = [_read(name) for name in names]
    folder = config.run.output_dir or "."
    storage.refuse_other_schemes(folder)
    path = storage.join(folder, PAGE)
    if storage.exists(path) and (storage.is_folder(path) or SIGNATURE not in _text(folder, PAGE)):
        raise UserError(
            f"This trainer did not write {path}, so it is untouched. Set Run.output_dir to another folder."
        )
    settings = differing_settings(runs)
    rows = [["", *names], *([name, *cells] for name, cells in (score_table(runs) | settings).items())]
    console.show_table([[shorten(" ".join(cell.split()), _WIDEST_CELL) for cell in row] for row in rows])
    for remark in describe_data_differences(runs):
        logger.warning(remark)
    storage.write_bytes(path, reports.comparison_page(runs).encode())
    logger.info("Their curves are in %s", path)
    return {"path": path, "scores": {each.name: each.scores for each in runs}, "settings": settings}
