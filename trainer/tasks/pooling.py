"""What stands for a text: its tokens' mean, or in a decoder the last token that is not the pad id."""

import tensorflow as tf

from trainer.models.stack import Batch
from trainer.tasks.base import Task


def settle_pad_id(task: Task, training: bool) -> int | None:
    """The id that pooling passes over. In training, the tokenizer to export is made to pad with it."""
    stored = getattr(task.source.config, "pad_token_id", None)
    if not training:
        return stored
    encoder = task.encoder
    if not encoder.spec.pools_last:
        return encoder.end_id if stored is None else stored
    # PyTorch refuses a batch without a pad id, and pools padding if the tokenizer pads with another.
    tokenizer = encoder.tokenizer
    known = range(min(encoder.spec.body.vocabulary, len(tokenizer)))
    choices = [tokenizer.pad_token_id, stored, encoder.end_id]
    pad_id = next((choice for choice in choices if choice is not None and choice in known), None)
    if pad_id is not None and pad_id != tokenizer.pad_token_id:
        # Naming an ordinary word as the pad token would change how texts are split.
        if pad_id not in tokenizer.added_tokens_decoder:
            pad_id = encoder.end_id
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    # Padding on the left would shift the positions. The side is saved only if `init_kwargs` has it.
    tokenizer.padding_side = "right"
    tokenizer.init_kwargs["padding_side"] = "right"
    return pad_id


def last_before_padding(batch: Batch, pad_id: int) -> tf.Tensor:
    """Like `examples/last`, but passing over pad ids that end a text. With no other token, the first."""
    first = batch["examples/first"]
    positions = tf.where(batch["tokens/ids"] == pad_id, 0, batch["tokens/positions"])
    last = tf.math.unsorted_segment_max(
        tf.reshape(positions, [-1]), tf.reshape(batch["tokens/slots"], [-1]), tf.shape(first)[0]
    )
    return first + tf.maximum(last, 0)


def mean_of_tokens(hidden: tf.Tensor, batch: Batch) -> tf.Tensor:
    """Each example's float32 mean, from the [tokens, width] vectors of all."""
    first = batch["examples/first"]
    slots = tf.reshape(batch["tokens/slots"], [-1])
    sums = tf.math.unsorted_segment_sum(tf.cast(hidden, tf.float32), slots, tf.shape(first)[0])
    return sums / tf.cast(batch["examples/last"] - first + 1, tf.float32)[:, None]


def pooled(mode: str, hidden: tf.Tensor, batch: Batch, unpooled: tf.Tensor) -> tf.Tensor:
    """One of sentence-transformers' poolings, in float32. It skips each text's first `unpooled` tokens."""
    hidden = tf.cast(hidden, tf.float32)
    first = batch["examples/first"]
    last = batch["examples/last"]
    unpooled = tf.minimum(unpooled, last - first)  # a token must be left
    if mode in ("first", "last"):
        return tf.gather(hidden, last if mode == "last" else first + unpooled)
    count = tf.shape(first)[0]
    slots = tf.reshape(batch["tokens/slots"], [-1])
    positions = tf.reshape(batch["tokens/positions"], [-1])
    slots = tf.where(positions >= tf.gather(unpooled, tf.maximum(slots, 0)), slots, -1)
    weights = tf.cast(positions + 1 if mode == "weightedmean" else tf.ones_like(positions), tf.float32)[
        :, None
    ]
    totals = tf.math.unsorted_segment_sum(weights, slots, count)
    if mode == "max":
        return tf.where(totals > 0, tf.math.unsorted_segment_max(hidden, slots, count), 0.0)
    totals = tf.maximum(totals, 1)
    sums = tf.math.unsorted_segment_sum(hidden * weights, slots, count)
    return sums / (tf.sqrt(totals) if mode == "mean_sqrt_len_tokens" else totals)
