"""How a run read its data when it began. A resumed run reads it in the same way."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DataSchema:
    """All fields are None for a new run."""

    columns: dict[str, Any] | None = None  # the training file's columns, by role
    classes: list[str] | None = None  # in the order of the head's rows
    date: str | None = None  # the day on which the run began, as YYYY-MM-DD, for chat templates
    held_out: str | None = None  # rows held out by Data.eval_share, if no rule finds them; see `encode_rows`
