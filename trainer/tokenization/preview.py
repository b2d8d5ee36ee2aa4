"""Shows an example as one line of text, with the tokens that have a loss between ⟦ and ⟧."""

import itertools
import os
import re
from collections.abc import Sequence

import numpy as np

from trainer.tokenization.tokenizer import TRUNCATED, Tokenizer

MOST_CHARACTERS = 1000  # shown of each run of tokens with, or without, a loss
_MAX_VALUES = 20
# Control characters would break the line, or be interpreted by a terminal.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_INPUTS = ("tokens/ids", "tokens/types", "targets/ids", "targets/labels", "picks/positions", TRUNCATED)
_BOOKKEEPING = [f"examples/{name}" for name in ("index", "record", "digest", "source", "held_out")]


def _shorten(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        half = MOST_CHARACTERS // 2
        text = f"{text[:half]} … {text[-half:]}"
    return _CONTROLS.sub(lambda control: control[0].encode("unicode_escape").decode(), text)


def mark_target(text: str) -> str:
    return f"⟦{_shorten(text)}⟧"


def _decode(tokenizer: Tokenizer, ids: np.ndarray) -> str:
    return tokenizer.backend.decode(ids[ids >= 0].tolist(), skip_special_tokens=False)


def _decode_and_split(tokenizer: Tokenizer, ids: np.ndarray, cuts: Sequence[int]) -> list[str]:
    """Decodes the ids and splits the text at `cuts`. Decoding each part alone would change its spaces."""
    text = _decode(tokenizer, ids)
    offsets = [len(os.path.commonprefix([text, _decode(tokenizer, ids[:cut])])) for cut in cuts]
    return [text[start:end] for start, end in itertools.pairwise([0, *offsets, len(text)])]


def plain(tokenizer: Tokenizer, ids: np.ndarray) -> str:
    return _shorten(_decode(tokenizer, ids))


def marked(tokenizer: Tokenizer, ids: np.ndarray, has_loss: np.ndarray) -> str:
    cuts = [index for index in range(1, len(ids)) if has_loss[index] != has_loss[index - 1]]
    stretches = zip([0, *cuts], _decode_and_split(tokenizer, ids, cuts), strict=True)
    return "".join(mark_target(text) if has_loss[start] else _shorten(text) for start, text in stretches)


def tagged(tokenizer: Tokenizer, ids: np.ndarray, tags: Sequence[str | None]) -> str:
    """Each tag follows the token that carries it."""
    cuts = [index + 1 for index, tag in enumerate(tags) if tag is not None]
    *stretches, rest = map(_shorten, _decode_and_split(tokenizer, ids, cuts))
    marks = [mark_target(tag) for tag in tags if tag is not None]
    return "".join(text + mark for text, mark in zip(stretches, marks, strict=True)) + rest


def labelled(tokenizer: Tokenizer, ids: np.ndarray, label: str | list[str] | float) -> str:
    if isinstance(label, list):
        label = ", ".join(label)
    elif isinstance(label, float):
        label = f"{label:g}"
    return f"{plain(tokenizer, ids)} → {mark_target(label)}"


def _format_values(values: np.ndarray) -> str:
    flat = np.ravel(values).tolist()
    shown = [f"{value:g}" if isinstance(value, float) else str(value) for value in flat[:_MAX_VALUES]]
    if len(flat) > _MAX_VALUES:
        shown.append("…")
    return " ".join(shown)


def of_fields(tokenizer: Tokenizer, example: dict[str, np.ndarray]) -> str:
    """The default preview for a task: the text, then the tokens to predict and the other fields."""
    answers = []
    for field, values in example.items():
        if field == "picks/labels" and values.dtype.kind == "i":
            answers.append(_decode(tokenizer, values))
        elif field not in (*_INPUTS, *_BOOKKEEPING):
            answers.append(f"{field.partition('/')[2]}: {_format_values(values)}")
    if not answers:
        return plain(tokenizer, example["tokens/ids"])
    return labelled(tokenizer, example["tokens/ids"], "; ".join(answers))
