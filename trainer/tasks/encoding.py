"""Encodes a file through its task, and marks each example with its record and a digest of its text."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
from more_itertools import chunked

from trainer.data.examples import RECORDS_A_CHUNK, Examples
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.tasks.base import Task


def text_digests(texts: Iterable[str]) -> np.ndarray:
    """[texts, 2] of int32. Texts that differ only in case, spacing or Unicode form have the same digest."""
    digests = bytearray()
    for text in texts:
        words = unicodedata.normalize("NFKC", text).casefold().split()
        digests += hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=8).digest()
    return np.frombuffer(digests, np.int32).reshape(-1, 2)


def token_texts(examples: Examples) -> list[str]:
    """Each example's tokens, written out for `text_digests`."""
    ends = np.cumsum(examples.lengths["tokens"])[:-1]
    return [ids.tobytes().hex() for ids in np.split(examples["tokens/ids"], ends)]


def _record_texts(
    task: Task, records: list[Any], examples: Examples, record_indices: np.ndarray
) -> list[str]:
    """What makes two records copies: the task's text for them, or else their tokens."""
    texts = [task.text_of(record) for record in records]
    if None not in texts:
        return cast(list[str], texts)
    by_tokens = [""] * len(records)
    for index, tokens in zip(record_indices, token_texts(examples), strict=True):
        by_tokens[index] += tokens
    return by_tokens


def check_vocabulary(task: Task, chunk: Examples, split: Split) -> None:
    """A device would read an id beyond the table as zeros or as the last row, without a word."""
    spec = task.encoder.spec
    for field, stack in (("tokens/ids", spec.body), ("targets/labels", spec.stacks[-1])):
        if field in chunk.fields and (largest := chunk[field].max(initial=0)) >= stack.vocabulary:
            raise UserError(
                f"The tokenizer gives the id {largest} for a text in {split.path}, but the model's "
                f"vocab_size is {stack.vocabulary}. Use the tokenizer that belongs to the model."
            )


def encode_records(task: Task, split: Split, given: Iterable[Any] | None = None) -> Iterator[Examples]:
    """The whole file, or the `given` records of it, a chunk at a time."""
    for records in chunked(task.read(split) if given is None else given, RECORDS_A_CHUNK):
        examples = task.encode(records, split)
        indices = examples.fields.get("examples/record", np.arange(len(records)))
        digests = text_digests(_record_texts(task, records, examples, indices))
        yield examples.updated({"examples/record": indices + split.rows, "examples/digest": digests[indices]})
        split.rows += len(records)
