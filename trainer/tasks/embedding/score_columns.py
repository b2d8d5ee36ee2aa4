"""The column that says how alike a pair's texts are: a similarity, a judgement of relevance or a distance."""

import re
from collections.abc import Iterable

from trainer.data import readers
from trainer.data.readers.cells import YES_NO_VALUES, as_list, as_text, is_number
from trainer.data.readers.columns import Column, find_named
from trainer.errors import UserError

SIMILARITIES = ("score", "similarity", "similarity_score", "relatedness_score")
MAYBE_SCORES = ("label", "quality", "is_duplicate")
UNSCORED = "If every pair is a positive, set Data.label_column=[]."
_JUDGEMENT = re.compile(
    r"(is_?)?(not_|non_?|ir|un)?(relevant|related)|(is_?)(selected|similar|match|positive|negative|paraphrase)"
    r"|(relevan(ce|cy)|rel|judge?ment)(_?(score|label|grade|judge?ment))?s?"
)
_NEGATED = re.compile(r"(is_?)?((not_|non_?|ir|un)(relevant|related)|negative)")
_DISTANCE_WORDS = {"distance", "distances", "dist", "dissimilarity", "divergence"}
_DOUBTFUL_WORDS = {"score", "scores", "label", "labels", "similarity", "sim", "rank", "rating", "grade"}
_DOUBTFUL_WORDS |= {"relevance", "relevant", "relatedness"}
_VERDICTS = YES_NO_VALUES | {"y": 1.0, "relevant": 1.0, "n": 0.0, "irrelevant": 0.0, "not relevant": 0.0}


def _collect_values(column: Column, rows: Iterable[readers.Row]) -> set[str]:
    """The distinct cells, and items of lists, in lower case."""
    items = (item for row in rows for item in as_list(row.values[column.index]))
    return {as_text(item).strip().lower() for item in items} - {""}


def is_judgement(column: Column) -> bool:
    return _JUDGEMENT.fullmatch(column.key) is not None


def is_distance(column: Column) -> bool:
    return bool(_DISTANCE_WORDS.intersection(column.key.split("_")))


def is_lower_closer(column: Column) -> bool:
    return is_distance(column) or _NEGATED.fullmatch(column.key) is not None


def _is_yes_or_no(column: Column) -> bool:
    values = _collect_values(column, column.table.sample)
    if len(values) == 1 and values <= _VERDICTS.keys():  # The file may be sorted by this column.
        values = _collect_values(column, column.table.rows())
    return len(values) == 2 and values <= _VERDICTS.keys()


def find_score(columns: list[Column], has_negatives: bool) -> Column | None:
    """Beside negatives only a relevance judgement counts, since a score there comes from negative mining."""
    judgements = list(filter(is_judgement, columns))
    if has_negatives:
        return next(iter(judgements), None)
    named = find_named(columns, SIMILARITIES + MAYBE_SCORES)
    distances = [column for column in columns if is_distance(column) and not column.phrases]
    lists = [column for column in columns if column.key in ("scores", "labels") and column.nested]
    return next(iter(named + judgements + distances + lists), None)


def check_is_score(column: Column) -> None:
    """Refuses class ids, such as those of NLI, whose order says nothing about similarity."""
    values = _collect_values(column, column.table.sample)
    has_fractions = any(is_number(value) and not value.lstrip("+-").isdecimal() for value in values)
    is_named = column.key in (*SIMILARITIES, "scores") or is_judgement(column) or is_distance(column)
    if not (is_named or has_fractions or _is_yes_or_no(column)) or column.index in column.table.class_names:
        raise UserError(
            f"{column.table.path}: {column.title} may hold classes, not scores that rise with likeness. "
            f"If they do rise, set Data.label_column to it. {UNSCORED}"
        )


def refuse_possible_judgements(unused: list[Column]) -> None:
    """Refuses to treat all pairs as positives if an unused column may say otherwise."""
    for column in unused:
        is_telling = bool(_DOUBTFUL_WORDS.intersection(column.key.split("_")))
        if not column.is_id and not column.phrases and (is_telling or _is_yes_or_no(column)):
            raise UserError(
                f"{column.table.path}: {column.title} may say which pairs belong together. "
                f"If it does, set Data.label_column to it. {UNSCORED}"
            )


def read_scores(row: readers.Row, column: Column) -> list[float]:
    """The cell's one score, or one for each item of its list."""
    scores = []
    for item in as_list(row.values[column.index]):
        verdict = _VERDICTS.get(as_text(item).strip().lower())
        scores.append(readers.number_of(row._replace(values=[item]), 0) if verdict is None else verdict)
    return scores


def approves_every_pair(column: Column) -> bool:
    """Whether a judgement says yes throughout, as in a file that lists the relevant pairs alone."""
    approval = 0.0 if is_lower_closer(column) else 1.0
    approvals = {word for word, verdict in _VERDICTS.items() if verdict == approval}
    cells = (row.values[column.index] for row in column.table.rows())
    return all(as_text(item).strip().lower() in approvals for cell in cells for item in as_list(cell))
