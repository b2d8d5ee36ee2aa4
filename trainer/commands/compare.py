"""--mode=compare: several runs' scores, the settings that differ, and a page with their curves."""

import json
import logging
import os
import re
from typing import Any

from trainer import reports, storage
from trainer.commands import outputs
from trainer.config import Config
from trainer.errors import UserError
from trainer.gin_config import spelled
from trainer.monitoring import console
from trainer.monitoring.journal import parsed_lines
from trainer.reports.comparison import SIGNATURE, Compared, differing_settings, score_table
from trainer.reports.rendering import shorten

logger = logging.getLogger("trainer")

PAGE = "compare.html"
_BINDING = re.compile(r"([\w./]+) = (.*)")
_WIDEST_CELL = 48


def _text(folder: str, name: str) -> str:
    try:
        return storage.read_bytes(storage.join(folder, name)).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _record(folder: str, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_text(folder, name) or "{}"))
    except (ValueError, TypeError) as error:
        raise UserError(f"{storage.join(folder, name)} is damaged ({error}).") from error


def _read(name: str) -> Compared:
    """config.gin is read as text, since loading it would run the modules that it imports."""
    folder = os.path.expanduser(name)
    storage.refuse_other_schemes(folder)
    bindings = map(_BINDING.fullmatch, _text(folder, outputs.CONFIG).split("\n"))
    settings = {found[1]: found[2] for found in bindings if found}
    if "Run.task" not in settings:
        raise UserError(f"{name} is no run's folder: it has no {outputs.CONFIG} of this trainer's.")
    lines = parsed_lines(_text(folder, outputs.METRICS).encode())
    status = _record(folder, outputs.STATUS)
    scores = _record(folder, outputs.TRAINING_SCORES) or _record(folder, outputs.SCORES)
    if not scores:  # a run that has not finished may have been evaluated on the way
        latest: dict[str, Any] = next((line for line in reversed(lines) if "eval_loss" in line), {})
        scores = {
            key.removeprefix("eval_"): value for key, value in latest.items() if key.startswith("eval_")
        }
    # A parameter that is newer than the run had its default then.
    defaults = {parameter: spelled(value) for parameter, value in Config().parameters().items()}
    return Compared(
        name, str(status.get("state", "unknown")), status.get("step"), scores, defaults | settings, lines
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
    storage.write_bytes(path, reports.comparison_page(runs).encode())
    logger.info("Their curves are in %s", path)
    return {"path": path, "scores": {each.name: each.scores for each in runs}, "settings": settings}
