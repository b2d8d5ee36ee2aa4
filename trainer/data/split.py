"""A train, eval or predict split: its file, and the statistics that are gathered while it is read."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DataSchema:
    """How a run read its data when it began, so that it resumes alike. All fields are None for a new run."""

    columns: dict[str, Any] | None = None  # the training file's columns, by role
    classes: list[str] | None = None  # in the order of the head's rows
    date: str | None = None  # the day on which the run began, as YYYY-MM-DD, for chat templates
    held_out: str | None = None  # rows held out by Data.eval_share, if no rule finds them; see `encode_rows`


@dataclass
class Split:
    """A task's `read` and `encode` get one of these, and fill in what they find."""

    name: str  # "train", "eval" or "predict"
    path: str
    target_path: str | None = None
    read_as: str = ""
    rows: int = 0
    longest_target: int = 0  # in tokens, where the task generates text
    remarks: Counter[str] = field(default_factory=Counter)  # row counts for the summary, by reason
    notices: list[str] = field(default_factory=list)  # logged again whenever the token cache is reused
    columns: dict[str, Any] | None = None  # the chosen columns, by role
    schema: DataSchema = field(default_factory=DataSchema)  # the same object as `Task.schema`
    header: list[str] = field(default_factory=list)  # the names of all columns, where the file gives them
    ignores_labels: bool = False  # true if training needs only the texts
    reads_replies: bool = False  # true if a file to predict holds replies, which are to be scored
    is_corpus: bool = False  # true for the documents that are embedded along with an evaluation file
    other_role: str = "not used"  # what the summary says of the columns that the model does not read
    selected: np.ndarray | None = None  # a mask of the plain-text rows to use; None means all

    def count_row(self) -> bool:
        """Counts a row of plain text, and returns whether `selected` includes it."""
        self.rows += 1
        return self.selected is None or bool(self.selected[self.rows - 1])

    @property
    def labelled(self) -> bool:
        return self.reads_replies or (self.name != "predict" and not self.ignores_labels)

    @property
    def keeps_blank_rows(self) -> bool:
        """Predictions line up with the input file, so its blank rows are kept."""
        return self.name == "predict"

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
