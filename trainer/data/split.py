"""One of the user's files, as a task meets it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trainer.data.schema import DataSchema


@dataclass
class Split:
    """One of the user's files, and what is learnt about it while it is read."""

    name: str  # "train", "eval" or "predict"
    path: str
    target_path: str | None = None
    read_as: str = ""
    rows: int = 0
    longest_target: int = 0  # in tokens, where the task generates text
    remarks: Counter[str] = field(default_factory=Counter)  # what happened, to how many rows
    notices: list[str] = field(default_factory=list)  # warnings, given again whenever the cache is used
    columns: dict[str, Any] | None = None  # those that were chosen, by role
    schema: DataSchema = field(default_factory=DataSchema)  # the task's, for code that has only the split
    header: list[str] = field(default_factory=list)  # the names of all columns, where the file gives them
    ignores_labels: bool = False  # a training file whose texts are all that is needed
    selected: np.ndarray | None = None  # marks the rows of running text to use, if not all

    def count_row(self) -> bool:
        """Counts a row of running text, and says whether to use it."""
        self.rows += 1
        return self.selected is None or bool(self.selected[self.rows - 1])

    @property
    def labelled(self) -> bool:
        return self.name != "predict" and not self.ignores_labels

    @property
    def keeps_blank_rows(self) -> bool:
        """Each row of a file gets a prediction."""
        return self.name == "predict"

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
