"""Finds and adds the special tokens around a text, in a graph."""

import tensorflow as tf

from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tokenization.tokenizer import Tokenizer


def has_ids_at(rows: tf.RaggedTensor, places: tf.Tensor, wanted: list[int]) -> tf.Tensor:
    """Whether each row has those ids at the places from 0 on."""
    expected = tf.gather(tf.constant([*wanted, -1]), tf.minimum(places, len(wanted)))
    matches = tf.math.unsorted_segment_sum(
        tf.cast(rows.values == expected, tf.int32), rows.value_rowids(), rows.nrows()
    )
    return matches == len(wanted)


def _strip_ids(rows: tf.RaggedTensor, wanted: list[int], at_end: bool = False) -> tf.RaggedTensor:
    """Without those ids at their start, or at their end, where they have them."""
    places = strings.positions_from_end(rows) if at_end else strings.positions(rows)
    has_them = has_ids_at(rows, places, wanted[::-1] if at_end else wanted)
    return strings.keep(rows, ~(tf.gather(has_them, rows.value_rowids()) & (places < len(wanted))))


def encode_framed(
    encoder: Tokenizer, tokenizer: GraphTokenizer, text: tf.Tensor, limit: int
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The ids with their special tokens, which a text may have spelt out already, and which rows were cut."""
    before, after = encoder.frame
    ids = _strip_ids(_strip_ids(tokenizer.encode(text), before), after, at_end=True)
    room = max(1, limit - len(before) - len(after))
    places = strings.positions_from_end(ids) if tokenizer.truncate_left else strings.positions(ids)
    return tokenizer.framed(strings.keep(ids, places < room))[0], ids.row_lengths() > room
