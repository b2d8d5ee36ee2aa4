"""The names that a Parquet ClassLabel gives to its integers, matched to a model's labels."""

import re

from trainer.errors import UserError

NO_LABEL = "-1"  # in a ClassLabel column, as the datasets library writes it; elsewhere -1 is a class
_POSITIVE = re.compile(r"1|yes|true|pos(itive)?|relevant")
_NEGATIVE = re.compile(r"0|no|false|neg(ative)?")
_NEGATION = r"(not?|non|ir|un|in|dis)[ _-]?"


def informative_names(class_names: list[str] | None) -> list[str] | None:
    """The class names, or None if they only repeat the integers."""
    numbered = (name.removeprefix("LABEL_") == str(index) for index, name in enumerate(class_names or []))
    return None if all(numbered) else class_names


def name_of(integer: str, class_names: list[str], where: str) -> str:
    if not integer.isdecimal() or int(integer) >= len(class_names):
        raise UserError(
            f"{where}: the label is {integer}, but the file names only the classes 0 to "
            f"{len(class_names) - 1}. Correct it, or set Classification.class_names=False."
        )
    return class_names[int(integer)]


def _is_opposite(negative: str, positive: str) -> bool:
    if _POSITIVE.fullmatch(positive) and _NEGATIVE.fullmatch(negative):
        return True
    return re.fullmatch(_NEGATION + re.escape(positive), negative) is not None


def find_binary_targets(class_names: list[str], where: str) -> list[str]:
    """A reranker's target for each class. Its positive class need not be the second, and is not in QNLI."""
    names = [name.lower() for name in class_names]
    if len(names) == 2 and _is_opposite(names[0], names[1]):
        return ["0", "1"]
    if len(names) == 2 and _is_opposite(names[1], names[0]):
        return ["1", "0"]
    raise UserError(
        f"{where} has the classes {', '.join(class_names[:5])}, which do not say what a reranker should "
        "score highly. If that is the integer 1, set Classification.class_names=False."
    )
