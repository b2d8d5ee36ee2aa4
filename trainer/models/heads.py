"""Heads turn hidden vectors into float32 logits, and pooled layers turn a text's vector into another."""

from dataclasses import replace

import tensorflow as tf

from trainer.layers import vocabulary_loss
from trainer.layers.activations import ACTIVATIONS, soft_capped
from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.embedding import Embedding
from trainer.layers.linear import Linear, float32_product, with_bias
from trainer.layers.norm import Norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import NormSpec
from trainer.models.spec import HeadSpec, PooledLayerSpec
from trainer.tracing.functions import needs_gradient

# The keys are class names in torch.nn.
POOLED_ACTIVATIONS = {
    "Identity": tf.identity,
    "Tanh": tf.tanh,
    "ReLU": tf.nn.relu,
    "GELU": tf.nn.gelu,
    "SiLU": ACTIVATIONS["silu"],
    "Sigmoid": tf.sigmoid,
}


def _float32_logits(features: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """Under XLA, generation makes no float32 copy of a table that is held in half precision."""
    are_half = features.dtype == table.dtype != tf.float32
    if not are_half or needs_gradient(features):
        return tf.matmul(tf.cast(features, tf.float32), tf.cast(table, tf.float32), transpose_b=True)
    # For a single row XLA would make that copy after all, so there is always one more.
    padded = tf.concat([features, features[..., :1, :]], -2)
    return float32_product(padded, table)[..., : tf.shape(features)[-2], :]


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
        features = self.features(hidden, noise)
        logits = _float32_logits(features, tf.convert_to_tensor(self.table.weight))
        if rows := self.table.trained_rows():
            # Their logits are replaced, since putting the rows into the table would copy it for each token.
            of_rows = replace(rows, values=tf.transpose(_float32_logits(features, rows.values)))
            logits = tf.transpose(of_rows.put_into(tf.transpose(logits)))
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
