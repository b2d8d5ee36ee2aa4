"""The signatures of a served model."""

from typing import Any

import tensorflow as tf

from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.serving.tokenizer import graph_tokenizer
from trainer.tasks.base import Task


def unpacked_batch(ids: tf.Tensor, mask: tf.Tensor, types: tf.Tensor | None) -> Batch:
    """The batch of a task, with one right-padded example a row."""
    rows = tf.range(tf.shape(ids)[0])
    width = tf.shape(ids)[1]
    slots = tf.where(mask > 0, rows[:, None], -1)
    return {
        "tokens/ids": ids,
        "tokens/types": tf.zeros_like(ids) if types is None else types,
        "tokens/positions": tf.range(width) * mask,
        "tokens/examples": slots,
        "tokens/slots": slots,
        "examples/index": rows,
        "examples/real": tf.ones_like(rows, tf.float32),
        "examples/first": rows * width,
        "examples/last": rows * width + tf.reduce_sum(mask, 1) - 1,
    }


def _specs(names: tuple[str, ...], shape: list[None], dtype: tf.DType) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec(shape, dtype, name) for name in names}


class Served(tf.Module):
    """Tracks plain variables and functions only, so loading needs neither Keras nor this package."""

    def __init__(self, task: Task, model: Transformer) -> None:
        super().__init__()
        self.weights = [parameter.variable for parameter in model.parameters.values()]
        encoder = task.encoder
        limit = task.encoder.max_length

        def on_ids(input_ids: tf.Tensor, attention_mask: tf.Tensor, token_type_ids: tf.Tensor = None) -> dict:
            tf.debugging.assert_less_equal(tf.shape(input_ids)[1], limit, "Too many tokens for this model.")
            tf.debugging.assert_less_equal(attention_mask[:, 1:], attention_mask[:, :-1], "Pad on the right.")
            return task.serve(model, unpacked_batch(input_ids, attention_mask, token_type_ids))

        names = ("input_ids", "attention_mask", *["token_type_ids"] * task.serves_segments)
        functions: dict[str, Any] = {"serving_default": (on_ids, _specs(names, [None, None], tf.int32))}
        if task.text_inputs:
            self.tokenizer = tokenizer = graph_tokenizer(encoder.tokenizer, limit)

            def tokenize(text: tf.Tensor, pair: tf.Tensor = None) -> dict[str, tf.Tensor]:
                text = task.served_prefix + text
                ids, types = tokenizer(text) if pair is None else tokenizer(text, pair)
                # As in training, the end token stands for a text with no token at all.
                lengths = tf.maximum(tf.cast(ids.row_lengths(), tf.int32), 1)
                shape = [tf.shape(lengths)[0], tf.maximum(tf.reduce_max(lengths), 1)]
                return {
                    "input_ids": ids.to_tensor(encoder.end_id, shape=shape),
                    "attention_mask": tf.sequence_mask(lengths, shape[1], tf.int32),
                    "token_type_ids": types.to_tensor(0, shape=shape) * int(encoder.has_segments),
                }

            def on_text(text: tf.Tensor, pair: tf.Tensor = None) -> dict[str, tf.Tensor]:
                return task.serve(model, unpacked_batch(*tokenize(text, pair).values()))

            strings = _specs(task.text_inputs, [None], tf.string)
            functions["token_ids"] = functions["serving_default"]
            functions |= {"serving_default": (on_text, strings), "tokenize": (tokenize, strings)}
        self.traced = {
            name: tf.function(function, autograph=False).get_concrete_function(**specs)
            for name, (function, specs) in functions.items()
        }

    def save(self, folder: str) -> None:
        tf.saved_model.save(self, folder, signatures=dict(self.traced))
