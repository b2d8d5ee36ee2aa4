"""Gemma 4's per-layer embeddings (PLE): each token has a small further input for every layer."""

import tensorflow as tf

from trainer.layers.activations import ACTIVATIONS
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import Embedding
from trainer.layers.linear import Linear
from trainer.layers.norm import Norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec


class PerLayerEmbeddings(Module):
    def __init__(self, scope: Scope, vocabulary: int, layers: int, block: BlockSpec) -> None:
        super().__init__(scope)
        self.layers = layers
        self.size = block.layer_input_size
        self.table = Embedding(scope.at("words"), vocabulary, layers * self.size)
        self.projection = Linear(scope.at("projection"), block.hidden_size, layers * self.size, bias=False)
        self.norm = Norm(scope.at("norm"), self.size, block.norm)

    def combine(self, looked_up: tf.Tensor, embedded: tf.Tensor, noise: DropoutRng) -> list[tf.Tensor]:
        """Each layer's [tokens, size] input, from the tokens' rows of `table` and their usual embeddings."""
        shape = [-1, self.layers, self.size]
        projected = self.projection(embedded, noise=noise) * embedded.shape[-1] ** -0.5
        normed = tf.cast(self.norm(tf.reshape(projected, shape)), tf.float32)
        total = (normed + tf.reshape(looked_up, shape) * self.size**0.5) * 2**-0.5
        return tf.unstack(tf.cast(total, self.scope.dtype), axis=1)


class LayerInputBranch(Module):
    """A block's third residual branch, in which the hidden state gates the layer's own input."""

    def __init__(self, scope: Scope, spec: BlockSpec) -> None:
        super().__init__(scope)
        self.activation = spec.activation
        self.gate = Linear(scope.at("gate"), spec.hidden_size, spec.layer_input_size, bias=False)
        self.out = Linear(scope.at("out"), spec.layer_input_size, spec.hidden_size, bias=False)
        self.norm = Norm(scope.at("norm"), spec.hidden_size, spec.norm)

    def call(self, stream: tf.Tensor, layer_input: tf.Tensor, *, noise: DropoutRng) -> tf.Tensor:
        gated = ACTIVATIONS[self.activation](self.gate(stream, noise=noise)) * layer_input
        return tf.cast(self.norm(self.out(gated, noise=noise)), tf.float32)
