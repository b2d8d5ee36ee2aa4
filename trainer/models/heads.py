"""Heads turn hidden vectors into float32 logits, and pooled layers turn a text's vector into another."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers import vocabulary_loss
from trainer.layers.activations import ACTIVATIONS, soft_capped
from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.embedding import Embedding
from trainer.layers.linear import Linear, with_bias
from trainer.layers.norm import Norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import NormSpec
from trainer.models.spec import HeadSpec, PooledLayerSpec

# The keys are class names in torch.nn.
POOLED_ACTIVATIONS = {
    "Identity": tf.identity,
    "Tanh": tf.tanh,
    "ReLU": tf.nn.relu,
    "GELU": tf.nn.gelu,
    "SiLU": ACTIVATIONS["silu"],
    "Sigmoid": tf.sigmoid,
}


class Head(Module):
    def __init__(
        self, scope: Scope, spec: HeadSpec, width: int, norm: NormSpec, token_embeddings: Embedding | None
    ) -> None:
        # Under LoRA a head trains in full, except for a table the size of the vocabulary.
        full = replace(scope, lora=None, dtype=scope.dtype if spec.over_vocabulary else "float32")
        super().__init__(full)
        self.spec = spec
        if spec.transform:
            self.transform = Linear(full.at("transform"), width, spec.transform, spec.transform_bias)
            width = spec.transform
        if spec.norm:
            self.norm = Norm(full.at("norm"), width, norm)
        if spec.hidden:
            self.hidden = Linear(full.at("hidden"), width, spec.hidden)
            width = spec.hidden
        if spec.tied and token_embeddings:
            self.table = token_embeddings
        else:
            table_scope = (scope if spec.over_vocabulary else full).at("output")
            self.table = Embedding(table_scope, spec.outputs, width, width**-0.5)
        self.bias = None
        if spec.bias:
            self.offsets = Module(full.at("output").training(not spec.fixed_bias))
            self.bias = self.offsets.add_parameter("bias", (spec.outputs,))

    def features(self, hidden: tf.Tensor, noise: DropoutRng) -> tf.Tensor:
        spec = self.spec
        noise = noise.at(self.scope.path)
        hidden = noise.at("input").drop(tf.cast(hidden, self.scope.dtype), spec.input_dropout)
        if spec.transform:
            hidden = ACTIVATIONS[spec.activation](self.transform(hidden))
        if spec.norm:
            hidden = self.norm(hidden)
        if spec.hidden:
            hidden = ACTIVATIONS["gelu"](self.hidden(hidden))
        if spec.input_scale != 1:
            hidden *= spec.input_scale
        return noise.drop(hidden, spec.dropout)

    def call(self, hidden: tf.Tensor, *, noise: DropoutRng) -> tf.Tensor:
        features = tf.cast(self.features(hidden, noise), tf.float32)
        logits = tf.matmul(features, self.table.matrix(), transpose_b=True)
        return with_bias(soft_capped(logits, self.spec.cap), self.bias)

    def scoring(self, hidden: tf.Tensor) -> vocabulary_loss.Scoring:
        """Returns the inputs for the chunked losses of layers/vocabulary_loss.py."""
        table = self.table.weight
        features = self.features(hidden, NO_DROPOUT)
        bias = None if self.bias is None else tf.convert_to_tensor(self.bias)
        weight = tf.convert_to_tensor(table)
        rows = self.table.trained_rows()
        return vocabulary_loss.Scoring(features, weight, bias, self.spec.cap, table.trains, rows)


class PooledLayer(Module):
    """Computes in float32 and, like a head, trains in full under LoRA."""

    def __init__(self, scope: Scope, spec: PooledLayerSpec) -> None:
        scope = replace(scope, lora=None, dtype="float32")
        super().__init__(scope)
        self.spec = spec
        if spec.kind == "Dense":
            self.linear = Linear(scope.at("linear"), spec.inputs, spec.outputs, spec.bias)
        if spec.residual and spec.inputs != spec.outputs:
            self.residual = Linear(scope.at("residual"), spec.inputs, spec.outputs, bias=False)
        if spec.kind == "LayerNorm":
            self.norm = Norm(scope.at("norm"), spec.inputs, NormSpec(epsilon=1e-5))

    def call(self, vectors: tf.Tensor, *, noise: DropoutRng) -> tf.Tensor:
        spec = self.spec
        if spec.kind == "Normalize":
            return tf.math.l2_normalize(vectors, -1)
        if spec.kind == "LayerNorm":
            return self.norm(vectors)
        if spec.kind == "Dropout":
            return noise.at(self.scope.path).drop(vectors, spec.dropout)
        projected = POOLED_ACTIVATIONS[spec.activation](self.linear(vectors))
        if not spec.residual:
            return projected
        return projected + (vectors if spec.inputs == spec.outputs else self.residual(vectors))
