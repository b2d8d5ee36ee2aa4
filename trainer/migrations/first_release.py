"""The columns and classes of a run that the first release began, which recorded neither."""

import dataclasses
from typing import Any

from trainer.config import Config
from trainer.config.loading import shipped
from trainer.data import readers
from trainer.data.files import splits
from trainer.data.formats.column_choice import Chooser, Needs
from trainer.data.formats.columns import Columns
from trainer.data.readers.columns import Column, find_column, list_columns
from trainer.data.split import DataSchema
from trainer.hub.pretrained import Pretrained, open_pretrained
from trainer.labels.scan import read_labels
from trainer.labels.vocabulary import Labels, is_number
from trainer.tasks.classification.settings import ClassificationSettings

_NEEDS: dict[Any, dict[str, Any]] = {
    "classification": {"label": "required", "pair": True},
    "causal_lm": {"target": "optional"},
    "seq2seq": {"target": "required"},
    "masked_lm": {},
}


class _ChooserByName(Chooser):
    """The first release chose columns by name, and never checked a name against the column's content."""

    def _refuse_written_rival(self, numeric: list[Column]) -> None:
        pass

    def _rival_labels(self, named: Column) -> list[Column]:
        return []

    def _pair_candidates(self) -> list[Column]:
        return self._free()

    def _is_misnamed(self, column: Column) -> bool:
        return False

    def _rival_texts(self, named: Column) -> list[Column]:
        return []

    def _unnamed_texts(self) -> list[Column]:
        return self._texts() or [column for column in self._free() if not column.numeric]

    def _refuse_left_out(self, text: Column) -> None:
        pass


def recover_schema(config: Config, schema: DataSchema) -> tuple[DataSchema, dict[str, Any]]:
    """The schema with what is missing from it, and the settings that make today's rules read it so."""
    task = config.run.task
    data = config.data
    path = shipped(config.required("Data.train"))
    if readers.split_folder(path, "train") != path:  # Its classes were those of all splits.
        path += f"{splits.SEPARATOR}{splits.ALL}"
    if task == "tagging":
        tags = {tag for sentence in readers.read_tagged(path, data) for tag in sentence.tags or ()}
        source = open_pretrained(config.model, True)
        return dataclasses.replace(schema, classes=_order_classes(source, task, tags or {"O"})), {}
    if task not in _NEEDS or data.train_target:
        return schema, {}
    if task != "classification" and not readers.holds_records(path, data):
        return schema, {}
    table = readers.open_table(path, data)
    if task == "causal_lm" and _holds_chats(table, config):
        return schema, {}
    needs: dict[str, Any] = _NEEDS[task] | (
        {"target": "required"} if task == "causal_lm" and data.target_column else {}
    )
    columns = _ChooserByName(table, Needs(data, **needs)).choose()
    schema = dataclasses.replace(schema, columns=columns.record(table))
    settings = _column_settings(columns, table)
    if task == "classification":
        schema = dataclasses.replace(schema, classes=_recover_classes(config, table, columns))
        settings["Classification.class_names"] = False
    return schema, settings


def _holds_chats(table: readers.Table, config: Config) -> bool:
    wanted = "messages" if config.data.text_column is None else config.data.text_column
    if wanted not in table.columns and config.data.text_column is None:
        return False
    return isinstance(find_column(list_columns(table), wanted, "Data.text_column").cells[0], list)


def _column_settings(columns: Columns, table: readers.Table) -> dict[str, Any]:
    """Named columns keep a table's other columns, such as a context, out of the example."""
    if len(columns.used) == len(table.columns):
        return {}
    return {
        f"Data.{role}_column": names if len(names) > 1 else names[0]
        for role, names in columns.record(table).items()
    }


def _recover_classes(config: Config, table: readers.Table, columns: Columns) -> list[str] | None:
    """Returns None for regression."""
    found = {table.columns[index] for index in columns.labels} if len(columns.labels) > 1 else set()
    has_lists = False
    settings = config.get(ClassificationSettings)
    for row in table.rows():
        cell = read_labels(row, table, columns, settings.label_separator)
        if cell is None:
            continue
        has_lists |= isinstance(cell, list)
        found.update(cell if isinstance(cell, list) else [cell])
    source = open_pretrained(config.model, True)
    problem = settings.problem
    if problem == "auto" and not has_lists and all(map(is_number, found)):
        has_fractions = not all(label.lstrip("+-").isdecimal() for label in found)
        has_one_output = source.has_head("classification") and source.config.num_labels == 1
        if has_fractions or (has_one_output and source.config.problem_type != "multi_label_classification"):
            problem = "regression"
    return None if problem == "regression" else _order_classes(source, "classification", found)


def _order_classes(source: Pretrained, kind: str, found: set[str]) -> list[str]:
    """Returns the checkpoint's classes if the data has exactly those, or else the data's, sorted."""
    stored = Labels.stored(source, kind)
    if stored and sorted(stored.ids.get(label, -1) for label in found) == list(range(len(stored.names))):
        return stored.names
    if all(map(is_number, found)):
        return sorted(found, key=lambda name: (float(name.replace(",", ".")), name))
    return sorted(found)
