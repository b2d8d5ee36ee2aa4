"""Exact match and F1 of an answer, as SQuAD defines them."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _normalise_answer(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()


def _f1(predicted: list[str], true: list[str]) -> float:
    if not predicted or not true:
        return float(predicted == true)
    return 2 * (Counter(predicted) & Counter(true)).total() / (len(predicted) + len(true))


def match(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """The best exact match and F1 over the accepted answers. With none, the right answer is empty."""
    predicted = _normalise_answer(answer)
    references = [words for words in map(_normalise_answer, accepted) if words] or [[]]
    return float(predicted in references), max(_f1(predicted, words) for words in references)
