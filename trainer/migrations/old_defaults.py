"""The defaults that have changed since format 1, as the settings that bring each one back."""

from typing import Any

from trainer.config import Config
from trainer.config.loading import shipped
from trainer.data import readers
from trainer.data.split import DataSchema, Split
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.tasks.embedding.data import group_columns
from trainer.tasks.embedding.task import Embedding

_SCALE = 20.0


def settings_in_effect(config: Config, schema: DataSchema, identity: dict[str, str]) -> dict[str, Any]:
    task = config.run.task
    settings: dict[str, Any] = {}
    if identity.get("Embedding.scale") == str(_SCALE):  # The runs of every task recorded it.
        settings["Embedding.scale"] = _SCALE
    if config.model.uses_lora or config.model.trainable_layers is not None:
        settings["Model.unfreeze_embeddings"] = False
    if task == "classification" and schema.classes is None:
        settings["Classification.problem"] = "regression"
    if task == "preference":
        settings["Preference.disable_dropout"] = False
    if task == "embedding":
        settings["Embedding.similarity"] = "cosine"
        settings |= _keep_pair_columns(config, schema)
    return settings


def _keep_pair_columns(config: Config, schema: DataSchema) -> dict[str, Any]:
    """Format 1 read one positive a row, ignored a judgement, and took a distance for a similarity."""
    if not schema.columns or not config.data.train:
        return {}
    path = readers.split_folder(shipped(config.data.train), "train")
    table = readers.open_table(path, config.data)
    partner = schema.columns["pair"][0]
    score = schema.columns.get("label", [None])[0]
    settings: dict[str, Any] = {}
    try:
        found = group_columns(table, Split("train", path), config.data, None)
    except UserError:
        return {"Data.label_column": [] if score is None else score, "Embedding.higher_is_closer": True}
    if len(found.partners) > 1:
        settings["Data.pair_column"] = partner
    if score is None and found.score:
        settings["Data.label_column"] = []
    if score is not None and found.is_reversed:
        settings["Embedding.higher_is_closer"] = True
    return settings


def prompts_in_effect(job: Job) -> dict[str, Any]:
    """Format 1 knew a side's prompt by fewer names, and gave a scored pair the default one."""
    task = job.task
    if not isinstance(task, Embedding) or job.config.data.prefix:
        return {}
    stored = task.stored_modules.prompts

    def first_of(*names: str) -> str:
        return next(filter(None, map(stored.get, names)), task.default_prompt)

    query = first_of() if task.is_scored else first_of("query")
    document = first_of() if task.is_scored else first_of("document", "passage", "corpus")
    split = job.datasets.split("train", next(iter(job.config.data.mixture or [None])))
    is_symmetric = next(task.read(split)).is_symmetric
    if task.choose_prompts(is_symmetric) == (query, document):
        return {}
    return {"Embedding.query_prompt": query, "Embedding.document_prompt": document}
