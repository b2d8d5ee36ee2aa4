"""Which rows Data.eval_share holds out. A text and its copies fall on the same side."""

import base64
import zlib
from collections.abc import Iterable

import numpy as np

from trainer.data.batching.order import held_out
from trainer.data.cache import TokenCache
from trainer.data.examples import HELD_OUT
from trainer.tasks.base import Task
from trainer.tasks.encoding import text_digests
from trainer.tasks.parts import Batching, get_part

_SHORTEST_COPY = 16  # in characters. A shorter line, such as a closing brace, repeats in any text.
_CHARACTERS_A_TOKEN = 4


def encode_rows(marked: np.ndarray) -> str:
    """A mask over rows, as text for a run's record."""
    return base64.b64encode(zlib.compress(np.packbits(marked).tobytes())).decode()


def decode_rows(text: str, count: int) -> np.ndarray:
    packed = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
    return np.unpackbits(packed, count=count).astype(bool)


def row_numbers(examples: TokenCache) -> np.ndarray:
    """Each example's row in the file. A block of running text counts as a row."""
    return examples.fields.get("examples/record", np.arange(len(examples)))


def get_strata(task: Task, examples: TokenCache) -> np.ndarray:
    strata = get_part(task, Batching).strata(examples.column)
    return np.zeros(len(examples), int) if strata is None else strata


def _first_copies(digests: np.ndarray) -> np.ndarray:
    """For each text, the index of the first one with its digest."""
    _, firsts, groups = np.unique(digests.view(np.int64).ravel(), return_index=True, return_inverse=True)
    return firsts[groups]


def hold_out_examples(task: Task, examples: TokenCache) -> np.ndarray:
    """Marks the examples to evaluate on."""
    if task.schema.held_out is not None:
        rows = row_numbers(examples)
        return decode_rows(task.schema.held_out, rows.max() + 1)[rows]
    has_digests = "examples/digest" in examples.fields
    groups = _first_copies(examples.column("examples/digest")) if has_digests else row_numbers(examples)
    held = held_out(groups, get_strata(task, examples), task.config.data.eval_share)
    if HELD_OUT not in examples.fields:
        return held
    decided = examples.column(HELD_OUT)
    return np.where(decided < 0, held, decided > 0)


def hold_out_running_text(
    task: Task, sources: Iterable[tuple[Iterable[str], bool]]
) -> list[np.ndarray] | None:
    """Marks the rows of each source to evaluate on. A source is its rows, and whether they are lines.

    Blocks of running text cannot be compared, since copies of a text are cut at different places.
    None if no row has a copy: whole blocks are then held out.
    """
    digests = []
    lengths = []
    are_lines = []
    for texts, has_lines in sources:
        own_lengths: list[int] = []
        digests.append(text_digests(_record_lengths(texts, own_lengths)))
        lengths.append(np.array(own_lengths, np.int64))
        are_lines.append(np.full(len(own_lengths), has_lines))
    length = np.concatenate(lengths)
    is_line = np.concatenate(are_lines)
    indices = np.arange(len(length))
    is_comparable = length >= np.where(is_line, _SHORTEST_COPY, 1)
    firsts = np.where(is_comparable, _first_copies(np.concatenate(digests)), indices)
    if (firsts == indices).all():
        return None
    # Neighbouring lines stay together, in passages of about a block, so that both sides read as text.
    new_characters = np.cumsum(np.where(is_line & (firsts == indices), length, 0))
    passage_size = min(task.encoder.max_length * _CHARACTERS_A_TOKEN, new_characters[-1] // 100 + 1)
    groups = np.where(is_line, len(indices) + new_characters // passage_size, indices)
    held = held_out(groups[firsts], np.zeros(len(indices), int), task.config.data.eval_share)
    return np.split(held, np.cumsum([len(each) for each in lengths])[:-1])


def _record_lengths(texts: Iterable[str], lengths: list[int]) -> Iterable[str]:
    for text in texts:
        lengths.append(len(text.strip()))
        yield text
