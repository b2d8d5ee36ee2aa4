"""What a task asks of a table, and the columns that it gets."""

from dataclasses import dataclass
from typing import Any, Literal

from trainer.config import Data
from trainer.data.readers import Table, find_column
from trainer.data.readers.columns import title

Need = Literal["required", "optional", "none"]


@dataclass(frozen=True)
class Needs:
    data: Data
    label: Need = "none"
    target: Need = "none"
    pair: bool = False  # whether a second text is looked for
    texts_settled: bool = False  # training has settled how many texts an example has


@dataclass(frozen=True)
class Columns:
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

    def describe(self, table: Table) -> str:
        return "; ".join(
            f"{role}: {', '.join(title(table, index) for index in indices)}"
            for role, indices in self._by_role().items()
        )

    def record(self, table: Table) -> dict[str, Any]:
        """Each role's columns by name, or by index where a name would not find them again."""

        def reference(index: int) -> str | int:
            name = table.columns[index]
            return name if table.has_header and table.columns.count(name) == 1 else index

        return {role: list(map(reference, indices)) for role, indices in self._by_role().items()}

    @classmethod
    def from_record(cls, record: dict[str, Any], table: Table) -> "Columns":
        def found(role: str) -> list[int]:
            return [find_column(table, each, f"This run's {role} column") for each in record.get(role, [])]

        pair = next(iter(found("pair")), None)
        target = next(iter(found("target")), None)
        return cls(found("text")[0], pair, tuple(found("label")), target)
