"""The one model: an encoder, a decoder or both, with named heads."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import take_rows
from trainer.layers.operations import PLAIN, Operations
from trainer.layers.parameters import Module, Parameter, Scope
from trainer.models.batch import Batch
from trainer.models.gatherer import ParamGatherer
from trainer.models.heads import Head, PooledLayer
from trainer.models.spec import ModelSpec, Tuning
from trainer.models.stack import Encoded, Stack, Tokens

AFTER_POOLING = "after_pooling"  # the path prefix of the layers that act on a pooled vector
OWN_PREFIX = "own."
TEACHER_PREFIX = "teacher_"
# The paths of the token tables. A model whose tables are tied has only the first.
INPUT_TABLE = "body.words."
OUTPUT_TABLE = "heads.language.output."


class Transformer(Module):
    """`parameters` holds every weight by path. A `keras_model` takes the place of the body."""

    def __init__(
        self,
        spec: ModelSpec,
        tuning: Tuning,
        keras_model: Callable[[], keras.Model] | None = None,
        prefix: str = "",
    ) -> None:
        scope = Scope(
            tuning.precision,
            spec.init_std,
            lora=tuning.lora and tuning.lora.with_prefix(prefix),
            frozen=tuning.frozen,
            token_rows=tuning.token_rows,
            quantization=tuning.quantization and tuning.quantization.with_prefix(prefix),
            path=prefix,
        )
        super().__init__(scope)
        self.spec = spec
        self.tuning = tuning
        # The engine sets these three. They affect speed and memory, but never the results.
        self.recompute = False
        self.operations: Operations = PLAIN
        self.gatherer = ParamGatherer()
        self.own: dict[str, keras.Layer] = {}
        self.teacher: Transformer | None = None  # a frozen model that the step runs too
        self.decoder = None
        token_embeddings = None
        if keras_model is None:
            top = self.body = Stack(scope.at("body"), spec.body, tuning.trainable_layers)
            if spec.decoder is not None:
                shared = self.body.token_embeddings if spec.shared_embeddings else None
                top = self.decoder = Stack(scope.at("decoder"), spec.decoder, tuning.trainable_layers, shared)
            self.hidden_size = top.spec.block.hidden_size
            token_embeddings = top.token_embeddings
        else:
            body = keras_model()
            probe = np.ones((1, 2), np.int32)
            self.hidden_size = body({"input_ids": probe, "attention_mask": probe}).shape[-1]
            self.adopt("body", body)
        norm = spec.stacks[-1].block.norm
        self.heads = {
            name: Head(scope.at("heads").at(name), head, self.hidden_size, norm, token_embeddings)
            for name, head in spec.heads.items()
        }
        self.after_pooling = [
            PooledLayer(scope.at(AFTER_POOLING).at(name), layer) for name, layer in spec.after_pooling.items()
        ]

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.scope.parameters

    @property
    def held(self) -> list[Parameter]:
        """Every parameter on the devices: the model's own, and its teacher's."""
        own = [parameter.held for parameter in self.parameters.values()]
        return own + (self.teacher.held if self.teacher else [])

    @property
    def trained(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters.values() if parameter.trains]

    def use_gatherer(self, gatherer: ParamGatherer) -> None:
        self.gatherer = gatherer
        if "body" not in self.own:
            self.body.gatherer = gatherer
        if self.decoder:
            self.decoder.gatherer = gatherer
        if self.teacher:
            self.teacher.use_gatherer(gatherer)

    def load(self, value_of: Callable[[Parameter], np.ndarray]) -> None:
        self.gatherer.load(value_of, self.parameters)

    def adopt(self, name: str, layer: keras.Layer) -> None:
        """Registers a user's built Keras layer, so that it is trained, saved and exported."""
        self.own[name] = layer
        for index, weight in enumerate(layer.weights):
            path = f"{OWN_PREFIX}{name}.{index}.{weight.name}"
            self.parameters[path] = Parameter(
                path, tuple(weight.shape), weight.dtype, weight.trainable, variable=weight.value
            )

    def call(self, *, batch: Batch, noise: DropoutRng, read: tf.Tensor | None = None) -> tf.Tensor:
        """Returns the last layer's [tokens, hidden_size] output, from the decoder if there is one.

        `read` selects tokens by flat index into rows x length, which saves most of that layer's work.
        """
        if self.decoder is None and "body" not in self.own:
            return self.states(batch, noise, read)[-1]
        hidden = self.states(batch, noise)[-1]
        if self.decoder is not None:
            encoded = Encoded(Tokens.of(batch, "tokens"), hidden)
            start_id = self.spec.decoder_start_token_id
            targets = Tokens.of(batch, "targets") if start_id is None else encoded.tokens.shifted(start_id)
            states = self.decoder.states(
                targets, noise.at("decoder"), self.operations, self.recompute, encoded
            )
            hidden = states[-1]
        return hidden if read is None else take_rows(hidden, read)

    def states(self, batch: Batch, noise: DropoutRng, read: tf.Tensor | None = None) -> list[tf.Tensor]:
        """Returns the body's hidden states, as `Stack.states` does. A Keras body ignores `read`."""
        tokens = Tokens.of(batch, "tokens")
        if "body" not in self.own:
            return self.body.states(tokens, noise.at("body"), self.operations, self.recompute, read=read)
        inputs = {"input_ids": tokens.ids, "attention_mask": tf.cast(tokens.examples >= 0, tf.int32)}
        # Keras' dropout is stateful and batch norm mixes examples: either would tie results to layout.
        output = self.own["body"](inputs, training=False)
        if output.shape.rank == 2:
            output = tf.repeat(output, tf.shape(tokens.ids)[1], axis=0)
        return [tf.reshape(output, [-1, self.hidden_size])]

    def example_cells(self, batch: Batch) -> tf.Tensor:
        """The flat index of the token that represents each example: its first, or in a decoder its last."""
        batch = Batch(batch)
        return batch.last_token_indices if self.spec.pools_last else batch.first_token_indices

    def per_example(self, hidden: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Picks each example's representative vector from the output for all tokens."""
        return tf.gather(hidden, self.example_cells(batch))


def check_tuning(spec: ModelSpec, tuning: Tuning) -> None:
    """Refuses a precision or a choice of layers that the model cannot honour."""
    if spec.overflows_float16 and tuning.precision == "float16":
        raise UserError(
            "This model's activations overflow float16, which would give NaNs. "
            'Set Hardware.precision="bfloat16", or "float32" on a card older than the A100.'
        )
    wanted = tuning.trainable_layers
    most = max(stack.layers for stack in spec.stacks)
    if wanted is not None and wanted > most:
        raise UserError(f"Model.trainable_layers is {wanted}, but the model has {most} layers.")
    if wanted and wanted < most and spec.body.shared_layers:
        raise UserError(
            f"This model's {most} layers share one set of weights, so the top {wanted} cannot train alone. "
            f"Set Model.trainable_layers to 0, {most} or None."
        )
