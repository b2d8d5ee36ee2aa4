"""Upgrades a training run's records from format 1, which the first two releases wrote, to today's.

Format 1 did not record choices such as columns, classes and held-out rows. They are recovered here and
stored in the record, so that the rest of the trainer needs only today's rules.
"""

import ast
import contextlib
import dataclasses
import functools
import logging
import re
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.format import DamagedCheckpoint
from trainer.checkpoints.store import CheckpointStore
from trainer.config import Config
from trainer.config.loading import bindings_of_the_job, find_secrets, spelled
from trainer.data.batching.order import held_out
from trainer.data.cache import TokenCache
from trainer.data.dataset import Dataset
from trainer.data.files import splits
from trainer.errors import UserError
from trainer.jobs import identity
from trainer.jobs.best_metric import Best, require_direction
from trainer.jobs.held_out import encode_rows, get_strata, row_numbers
from trainer.jobs.job import Job
from trainer.jobs.record import FORMAT, SCORED, RunRecord, new_schema, resolve_schema
from trainer.migrations import first_release, old_rules
from trainer.monitoring.metrics_writer import json_line, read_json, write_text
from trainer.storage.checksums import digest

logger = logging.getLogger("trainer")

_FOLDER = "folder"  # the key under which `with_folder_facts` adds to a record
_FIRST_RULES = 1
_CHOSE_COLUMNS_AND_CLASSES = (
    *("Data.text_column", "Data.pair_column", "Data.label_column", "Data.target_column"),
    "Classification.problem",
)
_LOWER_WAS_BETTER = ("loss", "perplexity", "mse", "mae", "error")


@dataclasses.dataclass(frozen=True)
class Upgrade:
    record: RunRecord
    forgets_best: bool  # the best score so far was chosen in the wrong direction, or on other rows
    scored: str | None  # the digest of the evaluation, if the stored scores are known to be of it


def is_outdated(stored: dict[str, Any]) -> bool:
    return bool(stored) and stored.get("format", 1) < FORMAT


def with_folder_facts(stored: dict[str, Any], local: Path) -> dict[str, Any]:
    """Adds what format 1 kept only in the folder's other files, which the chief alone is sure to see."""
    config_file = local / "config.gin"
    text = config_file.read_text("utf-8", "replace") if config_file.exists() else ""
    facts = {
        "settings": dict(re.findall(r"^(Training\.\w+|Data\.eval) = (.*)$", text, re.MULTILINE)),
        "total_steps": stored.get("total_steps") or read_json(local / "status.json").get("total_steps"),
    }
    return stored | {_FOLDER: facts}


def upgrade(stored: dict[str, Any], config: Config) -> Upgrade:
    """Every worker calls it, with the same result. Refuses a config that is not the stored job's."""
    folder = config.required("Run.output_dir")
    old_identity = stored["identity"]
    with _without_warnings():
        needed = _settings_that_todays_rules_need(stored, old_identity, config)
        record, job, train, evaluation = _rebuild(stored, config)
    current = identity.identity(job, train, evaluation)
    unrecorded = (identity.EXAMPLES, identity.MODEL_SETTINGS, identity.DIRECTION)
    kept = [name for name in record.kept_settings if name in current and _was_unset(name, old_identity)]
    explained = [*unrecorded, *needed, *kept]
    reread = _folders_that_read_differently(old_identity, current, config)
    comparable = _with_todays_bindings(old_identity, config)
    comparable |= {name: current[name] for name in (*explained, *reread)}
    identity.refuse_changes(comparable, current, folder)

    metric = config.training.best_metric
    was_reversed = bool(metric) and require_direction(job.task) == str(metric).endswith(_LOWER_WAS_BETTER)
    forgets_best = was_reversed or "Data.eval" in reread
    # With a checkpoint, the scores can simply be taken again.
    is_same_file = stored[_FOLDER]["settings"].get("Data.eval") == spelled(job.config.data.eval)
    trusts_scores = "step" not in stored and is_same_file
    logger.warning(
        "An earlier release began this run. It keeps its weights, length, columns, classes, held-out rows "
        "and settings. Corrections to how text is read, tokenised and scored apply from here on."
    )
    return Upgrade(
        dataclasses.replace(record, identity=current, schema=resolve_schema(job, train)),
        forgets_best,
        identity.evaluation_digest(config, evaluation) if trusts_scores else None,
    )


def write_upgrade(upgraded: Upgrade, stored: dict[str, Any], store: CheckpointStore, local: Path) -> None:
    """Runs on the chief. The newest checkpoint goes last, so that after a kill the upgrade is repeated."""
    record = upgraded.record.to_json()
    scored = {SCORED: upgraded.scored} if upgraded.scored else {}
    write_text(local / "job.json", json_line(record | scored, indent=2))
    status = read_json(local / "status.json")
    for step in reversed(store.steps()):
        with contextlib.suppress(DamagedCheckpoint):
            old = checkpoint_format.read_record(store.path(step), step)
            is_this_job = old.get("id") == record["id"] or old.get("identity") == stored["identity"]
            if not is_this_job:
                continue
            position = {name: old[name] for name in ("step", "window", "best", "total_steps")}
            ended_here = (status.get("state"), status.get("step")) == ("finished", step)
            position["finished"] = ended_here and step < old["total_steps"]
            if upgraded.forgets_best:
                position["best"] = dataclasses.asdict(Best())
            checkpoint_format.replace_record(
                store.path(step), step, position | record, position["best"]["step"]
            )


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """The job is built once more to be run, and gives its warnings then."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _with_todays_bindings(old: dict[str, str], config: Config) -> dict[str, str]:
    """Format 1 recorded the user's secrets, and compared no binding that it had not recorded."""
    ours = {*config.parameters(), identity.FROZEN_MODEL}
    own = {name: value for name, value in old.items() if name not in ours}
    standard = {name: value for name, value in old.items() if name in ours}
    return standard | bindings_of_the_job(config) | find_secrets(config).drop(own)


def _folders_that_read_differently(old: dict[str, str], current: dict[str, str], config: Config) -> list[str]:
    """The data settings whose files are unchanged, though today's rules read only some of them."""
    data = config.data
    fingerprints: dict[str, Callable[[], str]] = {}
    if sources := data.mixture:
        fingerprints["Data.train"] = lambda: digest([old_rules.fingerprint(path, None) for path in sources])
    elif data.train:
        fingerprints["Data.train"] = functools.partial(old_rules.fingerprint, data.train, data.train_target)
    if data.eval:
        fingerprints["Data.eval"] = functools.partial(old_rules.fingerprint, data.eval, data.eval_target)
    elif data.eval_share:
        fingerprints["Data.eval"] = fingerprints["Data.train"]
    return [name for name, take in fingerprints.items() if old[name] != current[name] and old[name] == take()]


def _was_unset(parameter: str, old: dict[str, str]) -> bool:
    return parameter not in old or old[parameter] == spelled(Config().parameters()[parameter])


def _settings_that_todays_rules_need(
    stored: dict[str, Any], old: dict[str, str], config: Config
) -> list[str]:
    """The settings that the user has added because, without them, the run's data is now refused."""
    defaults = Config().parameters()
    added = {
        name: defaults[name]
        for name, value in config.parameters().items()
        if name.startswith(("Data.", "Classification.", "Embedding."))
        and value != defaults[name]
        and _was_unset(name, old)
        and identity.is_compared(name)
    }
    needed: list[str] = []
    while added:
        try:
            _rebuild(stored, config.with_parameters(added))
            break
        except UserError as refusal:
            named = [name for name in added if name in str(refusal)]
        if not named:
            break
        needed += named
        added = {name: default for name, default in added.items() if name not in named}
    return needed


def _rebuild(stored: dict[str, Any], config: Config) -> tuple[RunRecord, Job, Dataset, Dataset | None]:
    """The job under today's rules, with all that it keeps from the old ones."""
    begun = stored.get("beginning", {})
    schema = dataclasses.replace(new_schema(), columns=begun.get("columns"), classes=begun.get("classes"))
    kept: dict[str, Any] = {}
    if begun.get("rules", _FIRST_RULES) == _FIRST_RULES:
        # The columns follow from the run's original settings, whatever the user has set since.
        then = {name: ast.literal_eval(stored["identity"][name]) for name in _CHOSE_COLUMNS_AND_CLASSES}
        schema, kept = first_release.recover_schema(config.with_parameters(then), schema)
    kept |= old_rules.settings_in_effect(config, schema, stored["identity"])
    record = RunRecord(
        stored.get("id") or uuid.uuid4().hex,
        schema=schema,
        commits=stored.get("commits", {}),
        kept_length=_recover_length(stored[_FOLDER]),
    )
    record = _keep_settings(record, config, kept)
    job = Job(record.apply_to(config), "train", schema=schema)
    later = old_rules.prompts_in_effect(job)
    old_length = ast.literal_eval(stored["identity"]["Data.max_length"])
    if job.task.encoder.max_length != old_length and config.data.max_length is None:
        later["Data.max_length"] = old_length
    if later:
        record = _keep_settings(record, config, later)
        job = Job(record.apply_to(config), "train", schema=schema)
    if config.data.eval_share:
        job.task.schema = dataclasses.replace(schema, held_out=_old_held_out_rows(job))
    return record, job, *job.datasets.for_training()


def _keep_settings(record: RunRecord, config: Config, settings: dict[str, Any]) -> RunRecord:
    """A setting that the user has given another value is not kept, and so is compared as any other."""
    given = config.parameters()
    defaults = Config().parameters()
    kept = {name: value for name, value in settings.items() if given[name] in (defaults[name], value)}
    return dataclasses.replace(record, kept_settings=record.kept_settings | kept)


def _recover_length(facts: dict[str, Any]) -> dict[str, float] | None:
    settings = facts["settings"]
    if settings.get("Training.steps") != "None" or not facts["total_steps"]:
        return None
    return {"epochs": float(settings["Training.epochs"]), "steps": facts["total_steps"]}


def _draw_old_rows(job: Job, examples: TokenCache) -> np.ndarray:
    """Format 1 drew each row by itself, whether or not it had copies."""
    return held_out(row_numbers(examples), get_strata(job.task, examples), job.config.data.eval_share)


def _old_held_out_rows(job: Job) -> str:
    examples = job.datasets.dataset("train").examples
    folder, is_split, _ = job.config.required("Data.train").rpartition(splits.SEPARATOR)
    if is_split and not job.config.data.mixture:
        # The rows were drawn from all splits. Those of the training split are among them, in their order.
        every = job.datasets.dataset("train", f"{folder}{splits.SEPARATOR}{splits.ALL}").examples
        old = zip(map(bytes, every.column("examples/digest")), _draw_old_rows(job, every), strict=True)
        wanted = map(bytes, examples.column("examples/digest"))
        held = np.array([next((is_held for text, is_held in old if text == own), False) for own in wanted])
    else:
        held = _draw_old_rows(job, examples)
    rows = row_numbers(examples)
    return encode_rows(np.isin(np.arange(rows.max() + 1), rows[held]))
