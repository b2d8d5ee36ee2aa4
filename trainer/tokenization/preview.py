"""An example's ids as text on one line, with what is learnt between ⟦ and ⟧."""

import itertools
import os
import re
from collections.abc import Sequence

import numpy as np

from trainer.tokenization.tokenizer import TRUNCATED, Encoder

MOST_CHARACTERS = 1000  # of a stretch that is all learnt, or all given
_MOST_VALUES = 20
# These would break the line, or be obeyed by a terminal.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_INPUTS = ("tokens/ids", "tokens/types", "targets/ids", "picks/positions")
_BOOKKEEPING = (
    "examples/index",
    "examples/record",
    "examples/digest",
    "examples/source",
    "examples/held_out",
)


def _shortened(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        half = MOST_CHARACTERS // 2
        text = f"{text[:half]} … {text[-half:]}"
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


def learnt(text: str) -> str:
    return f"⟦{_shortened(text)}⟧"


def _decoded(encoder: Encoder, ids: np.ndarray) -> str:
    return encoder.backend.decode(ids[ids >= 0].tolist(), skip_special_tokens=False)


def _stretches(encoder: Encoder, ids: np.ndarray, cuts: Sequence[int]) -> list[str]:
    """The text, cut before each of these tokens. Decoded apart, stretches would lose or gain spaces."""
    text = _decoded(encoder, ids)
    places = [len(os.path.commonprefix([text, _decoded(encoder, ids[:cut])])) for cut in cuts]
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


def plain(encoder: Encoder, ids: np.ndarray) -> str:
    return _shortened(_decoded(encoder, ids))


def marked(encoder: Encoder, ids: np.ndarray, is_learnt: np.ndarray) -> str:
    cuts = [place for place in range(1, len(ids)) if is_learnt[place] != is_learnt[place - 1]]
    stretches = zip([0, *cuts], _stretches(encoder, ids, cuts), strict=True)
    return "".join(learnt(text) if is_learnt[start] else _shortened(text) for start, text in stretches)


def tagged(encoder: Encoder, ids: np.ndarray, tags: Sequence[str | None]) -> str:
    """Each tag follows the token that carries it."""
    cuts = [place + 1 for place, tag in enumerate(tags) if tag is not None]
    *stretches, rest = map(_shortened, _stretches(encoder, ids, cuts))
    marks = [learnt(tag) for tag in tags if tag is not None]
    return "".join(text + mark for text, mark in zip(stretches, marks, strict=True)) + rest


def answered(encoder: Encoder, ids: np.ndarray, answer: str) -> str:
    return f"{plain(encoder, ids)} → {learnt(answer)}"


def labelled(encoder: Encoder, ids: np.ndarray, label: str | list[str] | float) -> str:
    if isinstance(label, list):
        return answered(encoder, ids, ", ".join(label))
    return answered(encoder, ids, f"{label:g}" if isinstance(label, float) else label)


def _values(values: np.ndarray) -> str:
    flat = np.ravel(values).tolist()
    shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in flat[:_MOST_VALUES]]
    if len(flat) > _MOST_VALUES:
        shown.append("…")
    return " ".join(shown)


def of_fields(encoder: Encoder, example: dict[str, np.ndarray]) -> str:
    """For any task: the text, then the tokens that it predicts and its other fields."""
    answers = []
    for field, values in example.items():
        if field == "picks/labels" and values.dtype.kind == "i":
            answers.append(_decoded(encoder, values))
        elif field not in (*_INPUTS, *_BOOKKEEPING, TRUNCATED, "targets/labels"):
            answers.append(f"{field.partition('/')[2]}: {_values(values)}")
    if not answers:
        return plain(encoder, example["tokens/ids"])
    return answered(encoder, example["tokens/ids"], "; ".join(answers))
