"""Which columns of a table hold the text, its pair, the labels and the target."""

from trainer.data.formats.columns.agreement import check_same_columns
from trainer.data.formats.columns.chooser import Chooser
from trainer.data.formats.columns.chosen import Columns, Needs
from trainer.data.readers import Table
from trainer.data.split import Split

__all__ = ["Columns", "Needs", "check_same_columns", "choose_columns"]


def choose_columns(table: Table, split: Split, needs: Needs) -> Columns:
    """The columns that the run began with, or else those that the settings, names and contents show."""
    if split.schema.columns and split.name == "train":
        columns = Columns.from_record(split.schema.columns, table)
    else:
        columns = Chooser(table, needs).choose()
    split.columns = columns.record(table)
    split.header = list(table.columns) if table.has_header else []
    return columns
