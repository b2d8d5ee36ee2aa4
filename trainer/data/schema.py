"""How a run read its data when it began. A resumed run keeps to that."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DataSchema:
    """The default is that of a job that resumes nothing."""

    columns: dict[str, Any] | None = None  # the training file's, by role
    classes: list[str] | None = None  # in the order of the head's rows
    date: str | None = None  # the day on which the run began, as YYYY-MM-DD, for chat templates
    held_out: str | None = None  # the rows of Data.eval_share, where no rule finds them; see `encode_rows`
