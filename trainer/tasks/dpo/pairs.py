"""Preference pairs as examples, for DPO and for reward models.

A pair is one example, so its replies always share a micro-batch. They lie end to end in one row, each after
its own copy of the prompt, and neither attends to the other.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.formats import fields, rows
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.models.batch import Batch
from trainer.tasks.causal_lm.formats import RecordFormat
from trainer.tasks.causal_lm.sft import SFTEncoder
from trainer.tasks.dpo import data
from trainer.tasks.dpo.data import Pair, PairFields, copy_without_counts
from trainer.tokenization import loss_masks, preview
from trainer.tokenization.loss_masks import MaskedSequence

CHOSEN_LENGTH = "examples/chosen_length"
_IDENTICAL = "with identical replies"
_IDENTICAL_WHEN_CUT = "with replies that are identical once cut"


def _mask_shared_tokens(sides: list[MaskedSequence]) -> list[MaskedSequence]:
    """Removes the loss from the tokens that both sides start with, since they cancel in the margin."""
    shared = len(os.path.commonprefix([side.ids for side in sides]))
    return [side._replace(loss_mask=[False] * shared + side.loss_mask[shared:]) for side in sides]


@dataclass
class PairEncoder:
    """Reads and tokenises each side of a pair as causal_lm would."""

    format: RecordFormat

    @functools.cached_property
    def sft(self) -> SFTEncoder:
        return SFTEncoder(self.format.task.encoder, self.format.template)

    def _find_fields(self, table: readers.Table, split: Split) -> PairFields:
        return data.pair_fields(table, split, self.format.data, self.format.as_chat)

    def chosen_fields(self, table: readers.Table, split: Split) -> fields.Fields | None:
        sides = self._find_fields(table, split).sides
        return sides and sides[0]

    def read(self, split: Split) -> Iterator[Pair]:
        if split.target_path:
            raise UserError(f"Preferences are read from one table. Unset Data.{split.name}_target.")
        table = readers.open_table(split.path, self.format.data)
        found = self._find_fields(table, split)
        if found.sides is None:
            yield from data.read_whole_texts(table, split, self.format.data, found)
        else:
            tidied = data.with_prompts_once(table, split, found)
            chosen = self.format.read_table(tidied, split, found.sides[0])
            rejected = self.format.read_table(tidied, copy_without_counts(split), found.sides[1])
            for sides in zip(chosen, rejected, strict=True):
                yield data.mask_shared_turns(Pair(*sides))
        split.read_as = found.describe(table)

    def _truncate(self, whole: list[MaskedSequence], split: Split) -> list[MaskedSequence]:
        size = self.sft.tokenizer.max_length
        cut = loss_masks.truncate(self.sft.tokenizer, whole, size)
        split.remarks[rows.CUT] += any(len(side.ids) > size for side in whole)
        if cut[0].ids == cut[1].ids:
            split.remarks[_IDENTICAL if whole[0].ids == whole[1].ids else _IDENTICAL_WHEN_CUT] += 1
        return _mask_shared_tokens(cut)

    def tokenize(self, pairs: list[Pair], split: Split) -> list[list[MaskedSequence]]:
        """Both sides of each pair, before truncation."""
        chosen_rows = [pair.chosen for pair in pairs]
        rejected_rows = [pair.rejected for pair in pairs]
        chosen = self.sft.encode_with_loss_masks(chosen_rows, split)
        rejected = self.sft.encode_with_loss_masks(rejected_rows, copy_without_counts(split))
        self.sft.check_coverage(chosen_rows, chosen, split)
        return [list(sides) for sides in zip(chosen, rejected, strict=True)]

    def join(self, tokenized: list[list[MaskedSequence]], split: Split) -> Examples:
        columns: dict[str, list[Any]] = defaultdict(list)
        for whole in tokenized:
            first, second = self._truncate(whole, split)
            columns["tokens/ids"].append(first.ids + second.ids)
            # A text's first token has no loss, so the chosen text does not predict the rejected one.
            columns["tokens/learnt"].append([False, *first.loss_mask[1:], False, *second.loss_mask[1:]])
            columns[CHOSEN_LENGTH].append(len(first.ids))
        return Examples.of(columns)

    def describe(self, example: dict[str, np.ndarray]) -> str:
        boundary = example[CHOSEN_LENGTH]
        ids = example["tokens/ids"]
        loss_mask = example["tokens/learnt"] > 0
        chosen = preview.marked(self.sft.tokenizer, ids[:boundary], loss_mask[:boundary])
        rejected = preview.marked(self.sft.tokenizer, ids[boundary:], loss_mask[boundary:])
        return f"chosen: {chosen}\nrejected: {rejected}"


def refuse_only_identical_pairs(split: Split) -> None:
    """Call it once the whole file has been encoded."""
    if split.rows and split.remarks[_IDENTICAL] + split.remarks[_IDENTICAL_WHEN_CUT] == split.rows:
        cause = "once cut. Raise Data.max_length" if split.remarks[_IDENTICAL_WHEN_CUT] else "as written"
        raise UserError(f"{split.path} has nothing to learn: each pair's replies are identical {cause}.")


def _interleave(chosen: tf.Tensor, rejected: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.stack([chosen, rejected], 1), [-1])


def separate_texts(batch: Batch) -> Batch:
    """The same rows, with each pair as two examples: first its chosen text, and then its rejected one."""
    chosen_lengths = batch[CHOSEN_LENGTH]
    boundaries = tf.gather(chosen_lengths, tf.maximum(batch.example_indices, 0))
    starts = tf.where(batch.position_ids >= boundaries, boundaries, 0)
    is_rejected = tf.sign(starts)

    def number_texts(pairs: tf.Tensor, sides: tf.Tensor | int) -> tf.Tensor:
        return tf.where(pairs >= 0, 2 * pairs + sides, -1)

    first_rejected = batch.first_token_indices + chosen_lengths
    return batch.replace(
        position_ids=batch.position_ids - starts,
        segment_ids=number_texts(batch.segment_ids, is_rejected),
        example_indices=number_texts(batch.example_indices, is_rejected),
        example_mask=_interleave(batch.example_mask, batch.example_mask),
        example_ids=_interleave(number_texts(batch.example_ids, 0), number_texts(batch.example_ids, 1)),
        first_token_indices=_interleave(batch.first_token_indices, first_rejected),
        last_token_indices=_interleave(tf.maximum(first_rejected - 1, 0), batch.last_token_indices),
    )
