"""Which columns of a table hold the text, its pair, the labels and the target, as a run records it."""

from dataclasses import dataclass
from typing import Any

from trainer.data.readers import Table
from trainer.data.readers.columns import (
    Column,
    find_column,
    list_columns,
)
from trainer.data.split import Split
from trainer.errors import UserError


@dataclass(frozen=True)
class Columns:
    """The index of the column that each role has."""

    text: int
    pair: int | None = None
    labels: tuple[int, ...] = ()
    target: int | None = None

    def _by_role(self) -> dict[str, list[int]]:
        roles: dict[str, list[int | None]]
        roles = {"text": [self.text], "pair": [self.pair], "label": [*self.labels], "target": [self.target]}
        present = {role: [index for index in roles[role] if index is not None] for role in roles}
        return {role: indices for role, indices in present.items() if indices}

    @property
    def used(self) -> list[int]:
        return [index for indices in self._by_role().values() for index in indices]

    def by_role(self, table: Table) -> dict[str, list[Column]]:
        return {role: [Column(table, index) for index in found] for role, found in self._by_role().items()}

    def record(self, table: Table) -> dict[str, Any]:
        """For storing with the run: each role's columns by name, or by index if the name is not unique."""

        def reference(index: int) -> str | int:
            name = table.columns[index]
            return name if table.has_header and table.columns.count(name) == 1 else index

        return {role: list(map(reference, indices)) for role, indices in self._by_role().items()}

    @classmethod
    def from_record(cls, record: dict[str, Any], table: Table) -> "Columns":
        def found(role: str) -> list[int]:
            parameter = f"This run's {role} column"
            return [find_column(list_columns(table), each, parameter).index for each in record.get(role, [])]

        pair = next(iter(found("pair")), None)
        target = next(iter(found("target")), None)
        return cls(found("text")[0], pair, tuple(found("label")), target)


def remember_columns(split: Split, table: Table, columns: Columns) -> None:
    split.columns = columns.record(table)
    split.header = list(table.columns) if table.has_header else []


def check_same_columns(train: Split, evaluation: Split) -> None:
    """The files may call a column by different names, unless one of them has columns of both names."""
    if not (train.columns and evaluation.columns and train.header and evaluation.header):
        return
    for role, trained in train.columns.items():
        scored = evaluation.columns.get(role)
        if scored is None or set(scored) == set(trained):
            continue
        if set(trained) <= set(evaluation.header) or set(scored) <= set(train.header):
            raise UserError(
                f'The {role} is "{trained[0]}" in {train.path}, but would be "{scored[0]}" in '
                f"{evaluation.path}. Set Data.{role}_column to a column that both files have."
            )
