"""The signatures of a served model."""

import pkgutil
from typing import Any

import tensorflow as tf

from trainer.models.transformer import Transformer
from trainer.parallel.data_parallel import DataParallel
from trainer.serving.batches import padded, unpacked_batch
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tasks.base import Task
from trainer.tasks.language import GeneratingTask
from trainer.tasks.parts import Serving, get_part

TEXT = "serving_text"


def _trace_signature(function: Any, names: tuple[str, ...], shape: list[None], dtype: tf.DType) -> Any:
    specs = {name: tf.TensorSpec(shape, dtype, name) for name in names}
    return tf.function(function, autograph=False).get_concrete_function(**specs)


class ServedModel(tf.Module):
    """Tracks plain variables and functions only, so loading needs neither Keras nor this package."""

    def __init__(self, task: Task, model: Transformer, with_text: bool = True) -> None:
        super().__init__()
        assert isinstance(model.gatherer, DataParallel)
        self.weights = list(model.gatherer.store.variables.values())
        self.on_text: Any = None
        serving = get_part(task, Serving)
        limit = task.prompt_limit if isinstance(task, GeneratingTask) else task.encoder.max_length

        def on_ids(input_ids: tf.Tensor, attention_mask: tf.Tensor, token_type_ids: tf.Tensor = None) -> dict:
            tf.debugging.assert_less_equal(tf.shape(input_ids)[1], limit, "Too many tokens for this model.")
            tf.debugging.assert_less_equal(attention_mask[:, 1:], attention_mask[:, :-1], "Pad on the right.")
            return task.serve(model, unpacked_batch(input_ids, attention_mask, token_type_ids))

        names = ("input_ids", "attention_mask", *["token_type_ids"] * serving.serves_segments)
        self.traced = {"serving_default": _trace_signature(on_ids, names, [None, None], tf.int32)}
        if serving.text_inputs:
            self._take_text_by_default(task, model, serving.text_inputs)
        elif with_text and serving.text_signature:
            signature_class = pkgutil.resolve_name(serving.text_signature)
            self.on_text = signature_class(task, GraphTokenizer(task.encoder.tokenizer, limit))

            def on_text(**texts: tf.Tensor) -> dict[str, tf.Tensor]:
                return self.on_text(task, model, **texts)

            self.traced[TEXT] = _trace_signature(on_text, self.on_text.inputs, [None], tf.string)

    def _take_text_by_default(self, task: Task, model: Transformer, inputs: tuple[str, ...]) -> None:
        self.tokenizer = tokenizer = GraphTokenizer(task.encoder.tokenizer, task.encoder.max_length)

        def tokenize(text: tf.Tensor, pair: tf.Tensor = None) -> dict[str, tf.Tensor]:
            return padded(task.encoder, *tokenizer(task.served_prefix + text, pair))

        def on_text(text: tf.Tensor, pair: tf.Tensor = None) -> dict[str, tf.Tensor]:
            return task.serve(model, unpacked_batch(*tokenize(text, pair).values()))

        self.traced["token_ids"] = self.traced["serving_default"]
        self.traced[TEXT] = _trace_signature(on_text, inputs, [None], tf.string)
        self.traced["serving_default"] = self.traced[TEXT]
        self.traced["tokenize"] = _trace_signature(tokenize, inputs, [None], tf.string)

    def save(self, folder: str) -> None:
        tf.saved_model.save(self, folder, signatures=dict(self.traced))
