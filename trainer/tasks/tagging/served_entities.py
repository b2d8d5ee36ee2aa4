"""A tagger's entities as TensorFlow ops, grouped as metrics/entities.py groups them."""

import tensorflow as tf

from trainer.metrics.entities import CLOSING, OPENING, split_tag
from trainer.serving.tokenizer import strings


def _shift_right(values: tf.Tensor) -> tf.Tensor:
    return tf.concat([values[:1], values[:-1]], 0)


def find_entities(
    segments: tf.RaggedTensor, tagged: tf.Tensor, logits: tf.Tensor, tag_set: list[str]
) -> dict[str, tf.RaggedTensor]:
    """`segments` make up each text. `tagged` has the flat places of those that `logits` are for."""
    prefixes, kinds = zip(*map(split_tag, tag_set), strict=True)
    best = tf.argmax(logits, -1)

    def has_prefix(among: str) -> tf.Tensor:
        return tf.gather([prefix in among for prefix in prefixes], best)

    rows = tf.gather(segments.value_rowids(), tagged)
    labels = tf.gather(list(kinds), best)
    is_inside = ~has_prefix("O")
    follows_an_open_entity = _shift_right(is_inside & ~has_prefix(CLOSING)) & (tf.range(tf.size(best)) > 0)
    continues = follows_an_open_entity & (rows == _shift_right(rows)) & (labels == _shift_right(labels))
    opens = is_inside & (has_prefix(OPENING) | ~continues)

    count = tf.reduce_sum(tf.cast(opens, tf.int32))
    entity_of = tf.where(is_inside, tf.cumsum(tf.cast(opens, tf.int32)) - 1, -1)
    firsts = tf.boolean_mask(tagged, opens)
    lasts = tf.math.unsorted_segment_max(tagged, entity_of, count)
    lengths = tf.strings.length(segments.values, "UTF8_CHAR")
    before = tf.cumsum(lengths, exclusive=True)
    starts = before - tf.gather(before, tf.gather(segments.row_starts(), segments.value_rowids()))
    columns = {
        "entities": strings.join(tf.gather(segments.values, tf.ragged.range(firsts, lasts + 1))),
        "entity_labels": tf.boolean_mask(labels, opens),
        "entity_starts": tf.gather(starts, firsts),
        "entity_ends": tf.gather(starts + lengths, lasts),
        "entity_scores": tf.math.unsorted_segment_mean(
            tf.reduce_max(tf.nn.softmax(logits), -1), entity_of, count
        ),
    }
    owners = tf.boolean_mask(rows, opens)
    return {
        name: tf.RaggedTensor.from_value_rowids(values, owners, segments.nrows(), validate=False)
        for name, values in columns.items()
    }
