"""Chooses a table's columns for a task, from the settings, the columns' names and their contents."""

from dataclasses import dataclass
from typing import Literal

from trainer.config import Data
from trainer.data import column_names
from trainer.data.formats import related_columns
from trainer.data.formats.columns import Columns, remember_columns
from trainer.data.readers import Table
from trainer.data.readers.cells import as_list, as_text
from trainer.data.readers.columns import (
    Column,
    describe_sample,
    find_best_named,
    find_column,
    list_columns,
    match_columns,
)
from trainer.data.split import Split
from trainer.errors import UserError

Need = Literal["required", "optional", "none"]


@dataclass(frozen=True)
class Needs:
    """What a task needs from a table."""

    data: Data
    label: Need = "none"
    target: Need = "none"
    pair: bool = False  # whether a second text is looked for
    texts_settled: bool = False  # true if training has already fixed how many texts an example has


def choose_columns(table: Table, split: Split, needs: Needs) -> Columns:
    """The columns that the run began with, or else those that the settings, names and contents show."""
    if split.schema.columns and split.name == "train":
        columns = Columns.from_record(split.schema.columns, table)
    else:
        columns = Chooser(table, needs).choose()
    remember_columns(split, table, columns)
    return columns


class Chooser:
    """Gives each role a different column: from the settings first, then by name, then by content."""

    def __init__(self, table: Table, needs: Needs) -> None:
        self.table = table
        self.needs = needs
        self.data = needs.data
        self.columns = list_columns(table)
        self.taken: dict[Column, str] = {}  # with the setting that names each
        self.text: Column | None = None
        self.pair: Column | None = None
        self.target: Column | None = None
        self.labels: list[Column] = []
        self.seeks_label = needs.label != "none" and self.data.label_column is None
        self.seeks_target = needs.target != "none" and self.data.target_column is None

    def choose(self) -> Columns:
        if self._is_list_of_texts():
            return Columns(0)  # The settings describe the training file, not this one.
        self._take_given()
        # Names come before content, so that a well-named column is never taken for another role.
        self._take_named_target()
        self._take_named_label()
        self._take_pair()
        text = self.text or self._take_text()
        if self.seeks_target and self.needs.target == "required":
            self.target = self._take_one(self._texts() or self._free(), "target")
        if self.seeks_label:
            self._take_label(self._label_candidates())
        self._refuse_empty(text)
        self._refuse_left_out(text)
        return Columns(
            text.index,
            self.pair.index if self.pair else None,
            tuple(column.index for column in self.labels),
            self.target.index if self.target else None,
        )

    def _is_list_of_texts(self) -> bool:
        if len(self.columns) > 1 or self.data.pair_column is not None:
            return False
        if "required" in (self.needs.label, self.needs.target):
            return False
        return not self.table.has_header or self.data.text_column is None

    def _free(self) -> list[Column]:
        return [column for column in self.columns if column not in self.taken and not column.is_id]

    def _texts(self) -> list[Column]:
        """The untaken columns of free text, or of codes or labels if there is nothing better."""
        found = [column for column in self._free() if column.values]
        found = [column for column in found if not column.nested and not column.numeric]
        found = [column for column in found if not column.categorical] or found
        return [column for column in found if column.wordy] or found

    def _take_one(self, candidates: list[Column], role: str) -> Column:
        """Takes the only candidate for a role, or asks the user to choose."""
        if len(candidates) == 1:
            self.taken[candidates[0]] = f"Data.{role}_column"
            return candidates[0]
        options = " or ".join(column.title for column in candidates[:10])
        problem = f"the {role} could be {options}" if candidates else f"no column looks like the {role}"
        if len(self.columns) == 1:
            problem += " (if its lines do hold several columns, set Data.delimiter)"
        raise UserError(
            f"{self.table.path}: {problem}. Set Data.{role}_column to a name or an index from 0. "
            f"{describe_sample(self.table)} It was read as: {self.table.description}."
        )

    # Columns that the settings name.

    def _take_setting(
        self, wanted: str | int | None, parameter: str, optional: bool = False
    ) -> Column | None:
        if wanted is None:
            return None
        if optional and all(column in self.taken for column in match_columns(self.columns, wanted)):
            return None
        column = find_column(self.columns, wanted, parameter)
        if column in self.taken:
            raise UserError(
                f"{self.taken[column]} and {parameter} both name {column.title} of "
                f"{self.table.path}. Choose different columns. {describe_sample(self.table)}"
            )
        self.taken[column] = parameter
        return column

    def _take_given(self) -> None:
        data = self.data
        needs = self.needs
        self.text = self._take_setting(data.text_column, "Data.text_column")
        self.pair = self._take_setting(data.pair_column, "Data.pair_column")
        if needs.target != "none":
            optional = needs.target == "optional"
            self.target = self._take_setting(data.target_column, "Data.target_column", optional)
        if needs.label == "none" or data.label_column is None:
            return
        wanted = as_list(data.label_column)
        if not wanted:
            raise UserError("Data.label_column is an empty list. List the label columns, or leave it unset.")
        # Several label columns are all there or all absent.
        partly_there = len(wanted) > 1 and any(match_columns(self.columns, each) for each in wanted)
        optional = needs.label == "optional" and not partly_there
        given = [self._take_setting(each, "Data.label_column", optional) for each in wanted]
        self.labels = [column for column in given if column]

    # The target and the label.

    def _take_named_target(self) -> None:
        named = find_best_named(self._free(), column_names.TARGET) if self.seeks_target else []
        if not named:
            return
        if all(column.numeric for column in named):
            self._refuse_written_rival(named)
            if self.needs.target == "optional":
                return
        self.target = self._take_one(named, "target")
        self.seeks_target = False

    def _refuse_written_rival(self, numeric: list[Column]) -> None:
        """Asks the user, since a numeric `target` beside a `summary` may be a class id or the answer."""
        texts = [column for column in self._free() if column.sentences]
        if written := find_best_named(texts, column_names.TARGET):
            self._take_one(numeric + written, "target")

    def _take_named_label(self) -> None:
        named = find_best_named(self._free(), column_names.LABEL) if self.seeks_label else []
        if len(named) == 1 and self.needs.label == "required":
            named += self._rival_labels(named[0])
        if named:
            self._take_label(named)

    def _rival_labels(self, named: Column) -> list[Column]:
        """Other columns that could be the label, since a language or a score is often only metadata."""
        others = [column for column in self._free() if column is not named]
        if named.key in ("language", "lang"):
            classes = [column for column in others if column.categorical and len(set(column.values)) > 1]
            return [column for column in classes if column.key not in column_names.ANY_TEXT]
        if named.key in ("target", "topic"):  # in stance detection, the stance is the label
            return [column for column in others if column.key == "stance"]
        if named.key == "score":
            return [column for column in others if column.yes_or_no]
        return []

    def _label_candidates(self) -> list[Column]:
        filled = [column for column in self._free() if column.values]
        likely = [column for column in filled if column.nested or column.categorical or column.numeric]
        if likely or self.needs.label == "optional":
            return likely
        return [column for column in filled if column.mean_words <= 3]

    def _take_label(self, candidates: list[Column]) -> None:
        self.seeks_label = False
        if len(candidates) == 1 or self.needs.label == "required":
            self.labels = [self._take_one(candidates, "label")]

    # The text and its pair.

    def _take_pair(self) -> None:
        if self.text or self.pair or not self.needs.pair:
            return
        texts = self._texts()
        if self.table.has_header:
            pairs = related_columns.pairs_by_name(self._pair_candidates(), texts)
        else:
            two_texts = len(texts) == 2 and all(column.wordy for column in texts)
            pairs = [texts] if two_texts and len(self.columns) > 2 else []
        if len(pairs) == 1:
            first, second = pairs[0]
            self.text = self._take_one([first], "text")
            self.pair = self._take_one([second], "pair")

    def _pair_candidates(self) -> list[Column]:
        free = self._free()
        if any(column.phrases for column in free):
            return [column for column in free if not column.numeric]
        return free

    def _take_text(self) -> Column:
        candidates = self._named_texts() or self._unnamed_texts()
        if self.seeks_target and not self.table.has_header and len(candidates) == 2:
            self.target = self._take_one([candidates.pop()], "target")
            self.seeks_target = False
        return self._take_one(candidates, "text")

    def _named_texts(self) -> list[Column]:
        if self.needs.target == "none":
            tiers = column_names.TEXT
        elif self.target:
            tiers = column_names.SOURCE + column_names.TEXT
        else:
            tiers = column_names.TEXT[:1] + column_names.SOURCE + column_names.TEXT[1:]
        among = [column for column in self._free() if column.values] if self._texts() else self._free()
        among = [column for column in among if not self._is_misnamed(column)]
        named = find_best_named(among, tiers)
        if len(named) > 1:  # Beside real texts, "source" says where they came from.
            named = [column for column in named if not column.categorical] or named
        if len(named) == 1:
            return named + self._rival_texts(named[0])
        return named

    def _unnamed_texts(self) -> list[Column]:
        texts = self._texts()
        if self.table.has_header:
            texts = [column for column in texts if column.phrases] or texts
        return texts or [column for column in self._free() if not column.numeric]

    def _spare_phrases(self, beside: Column) -> list[Column]:
        """The other columns of phrases, unless the label or the target will need them."""
        others = [column for column in self._free() if column is not beside and column.phrases]
        if self.seeks_label:
            others = [column for column in others if column.sentences]
        if self.seeks_target and self.needs.target == "required" and len(others) == 1:
            return []
        return others

    def _is_misnamed(self, column: Column) -> bool:
        """Whether its name suggests text, but it holds numbers, classes or codes, and another has phrases."""
        if column.phrases or column.key not in column_names.ANY_TEXT:
            return False
        others = self._spare_phrases(column)
        if column.numeric:
            return bool(others)
        if column.key in column_names.TEXT[0] or column.nested:
            return False
        return (column.categorical or column.codes) and any(other.sentences for other in others)

    def _rival_texts(self, named: Column) -> list[Column]:
        """Columns of sentences that could be the text, if the well-named one has none or is mostly empty."""
        if named.nested:
            return []
        others = [column for column in self._spare_phrases(named) if column.sentences]
        if named.sentences:
            return [column for column in others if len(column.values) > 2 * len(named.values)]
        return [column for column in others if column.mean_words > 3 or column.mean_words < 1.8]

    # Checks of the result.

    def _refuse_empty(self, text: Column) -> None:
        if not text.values and not any(as_text(row.values[text.index]).strip() for row in self.table.rows()):
            raise UserError(
                f"{self.table.path}: {text.title} is empty in every row. "
                f"Fill it, or set Data.text_column. {describe_sample(self.table)}"
            )

    def _refuse_left_out(self, text: Column) -> None:
        # An explicit Data.text_column is trusted. Generation tasks do their own check, in prompts.py.
        if self.data.text_column is not None or self.needs.texts_settled or self.needs.target != "none":
            return
        left_out = [column for column in self._free() if related_columns.belongs_with(text, column)]
        if not left_out:
            return
        titles = " and ".join(column.title for column in left_out[:10])
        if len(left_out) == 1 and self.pair is None and not left_out[0].nested:
            remedy = f"Set Data.pair_column to {titles} to use both"
        else:
            remedy = "An example is one text or two, so join them into those"
        naming = "Data.text_column and Data.pair_column" if self.pair else "Data.text_column"
        raise UserError(
            f"{self.table.path}: {titles} would be left out of the example, whose text is {text.title}. "
            f"{remedy}, or set {naming} to do without."
        )
