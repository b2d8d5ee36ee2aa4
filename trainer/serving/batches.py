"""Turns a request's tokens into the batch that a task takes: special tokens, truncation and padding."""

import tensorflow as tf

from trainer.models.batch import Batch
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tokenization.tokenizer import Tokenizer


def unpacked_batch(ids: tf.Tensor, mask: tf.Tensor, types: tf.Tensor | None) -> Batch:
    """Builds a batch with one right-padded example in each row."""
    rows = tf.range(tf.shape(ids)[0])
    length = tf.shape(ids)[1]
    example_indices = tf.where(mask > 0, rows[:, None], -1)
    return Batch({"tokens/types": tf.zeros_like(ids) if types is None else types}).replace(
        input_ids=ids,
        position_ids=tf.range(length) * mask,
        segment_ids=example_indices,
        example_indices=example_indices,
        example_ids=rows,
        example_mask=tf.ones_like(rows, tf.float32),
        first_token_indices=rows * length,
        last_token_indices=rows * length + tf.reduce_sum(mask, 1) - 1,
    )


def padded(
    encoder: Tokenizer, ids: tf.RaggedTensor, types: tf.RaggedTensor | None = None
) -> dict[str, tf.Tensor]:
    # As in training, the end token stands for a text with no token at all.
    lengths = tf.maximum(tf.cast(ids.row_lengths(), tf.int32), 1)
    shape = [tf.shape(lengths)[0], tf.maximum(tf.reduce_max(lengths), 1)]
    segments = tf.zeros(shape, tf.int32) if types is None else types.to_tensor(0, shape=shape)
    return {
        "input_ids": ids.to_tensor(encoder.end_id, shape=shape),
        "attention_mask": tf.sequence_mask(lengths, shape[1], tf.int32),
        "token_type_ids": segments * int(encoder.has_segments),
    }


def batch_of(encoder: Tokenizer, ids: tf.RaggedTensor, types: tf.RaggedTensor | None = None) -> Batch:
    return unpacked_batch(*padded(encoder, ids, types).values())


def has_ids_at(rows: tf.RaggedTensor, positions: tf.Tensor, wanted: list[int]) -> tf.Tensor:
    """Whether each row has the wanted ids at positions 0, 1 and so on."""
    expected = tf.gather(tf.constant([*wanted, -1]), tf.minimum(positions, len(wanted)))
    matches = rows.with_values(tf.cast(rows.values == expected, tf.int32))
    return strings.row_sums(matches) == len(wanted)


def _strip_ids(rows: tf.RaggedTensor, wanted: list[int], at_end: bool = False) -> tf.RaggedTensor:
    """Removes those ids from the start, or the end, of each row that has them there."""
    positions = strings.positions_from_end(rows) if at_end else strings.positions(rows)
    has_them = has_ids_at(rows, positions, wanted[::-1] if at_end else wanted)
    return strings.keep(rows, ~(tf.gather(has_them, rows.value_rowids()) & (positions < len(wanted))))


def encode_texts(
    encoder: Tokenizer, tokenizer: GraphTokenizer, text: tf.Tensor, limit: int
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The ids with their special tokens, which a text may have spelt out already, and which rows were cut."""
    before, after = encoder.frame
    ids = _strip_ids(_strip_ids(tokenizer.encode(text), before), after, at_end=True)
    room = max(1, limit - len(before) - len(after))
    return tokenizer.add_special_tokens(tokenizer.truncate(ids, room))[0], ids.row_lengths() > room
