"""Short ways for tests to read a file."""

from trainer.config import Data
from trainer.data.formats.column_choice import Chooser, Needs
from trainer.data.readers import label_of, open_table, text_of


def choose_columns(table, data, **needs):
    return Chooser(table, Needs(data, **needs)).choose()


def cells(path, **settings):
    return [list(row.values) for row in open_table(path, Data(**settings)).rows()]


def examples(path, **settings):
    """Texts and labels, from inferred columns."""
    data = Data(**settings)
    table = open_table(path, data)
    columns = choose_columns(table, data, label="required")
    return [(text_of(row, columns.text), label_of(row.values[columns.labels[0]])) for row in table.rows()]
