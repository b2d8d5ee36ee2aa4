"""A request's tokens as the batch that a task takes."""

import tensorflow as tf

from trainer.models.batch import Batch
from trainer.tokenization.tokenizer import Tokenizer


def unpacked_batch(ids: tf.Tensor, mask: tf.Tensor, types: tf.Tensor | None) -> Batch:
    """With one right-padded example a row."""
    rows = tf.range(tf.shape(ids)[0])
    width = tf.shape(ids)[1]
    example_indices = tf.where(mask > 0, rows[:, None], -1)
    return Batch({"tokens/types": tf.zeros_like(ids) if types is None else types}).replace(
        input_ids=ids,
        position_ids=tf.range(width) * mask,
        segment_ids=example_indices,
        example_indices=example_indices,
        example_ids=rows,
        example_mask=tf.ones_like(rows, tf.float32),
        first_token_indices=rows * width,
        last_token_indices=rows * width + tf.reduce_sum(mask, 1) - 1,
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
