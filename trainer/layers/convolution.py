"""DeBERTa-v2's convolution over each example's tokens, which is added to the first layer's output."""

import tensorflow as tf

from trainer.layers.activations import ACTIVATIONS
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import take_rows
from trainer.layers.linear import with_bias
from trainer.layers.norm import Norm
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec, ConvolutionSpec


class Convolution(Module):
    def __init__(self, scope: Scope, spec: ConvolutionSpec, block: BlockSpec) -> None:
        super().__init__(scope)
        self.spec = spec
        self.hidden_size = block.hidden_size
        shape = (block.hidden_size, block.hidden_size, spec.size)
        self.weight = self.add_parameter("weight", shape, std=scope.init_std or 0.02, used_as=scope.dtype)
        self.bias = self.add_parameter("bias", (block.hidden_size,))
        self.norm = Norm(scope.at("norm"), block.hidden_size, block.norm)

    def _neighbourhoods(self, hidden: tf.Tensor, segment_ids: tf.Tensor) -> tf.Tensor:
        """Each token's window, as [tokens, hidden_size x size]. Other examples' tokens are zeroed."""
        side = self.spec.size // 2
        rows, length = tf.unstack(tf.shape(segment_ids), 2)
        hidden = tf.pad(tf.reshape(hidden, [rows, length, self.hidden_size]), [[0, 0], [side, side], [0, 0]])
        owners = tf.pad(segment_ids, [[0, 0], [side, side]])
        neighbours = []
        for start in range(self.spec.size):
            is_own = owners[:, start : start + length] == segment_ids
            neighbours.append(hidden[:, start : start + length] * tf.cast(is_own[..., None], hidden.dtype))
        return tf.reshape(tf.stack(neighbours, -1), [-1, self.hidden_size * self.spec.size])

    def call(
        self,
        inputs: tf.Tensor,
        stream: tf.Tensor,
        *,
        segment_ids: tf.Tensor,
        noise: DropoutRng,
        read: tf.Tensor | None,
    ) -> tf.Tensor:
        """`inputs` holds every token. If `read` is given, `stream` and the result hold only those."""
        neighbourhoods = self._neighbourhoods(tf.cast(inputs, self.scope.dtype), segment_ids)
        if read is not None:
            neighbourhoods = take_rows(neighbourhoods, read)
            noise = noise.taken(read)
        weight = tf.reshape(tf.cast(self.weight, self.scope.dtype), [self.hidden_size, -1])
        convolved = with_bias(tf.matmul(neighbourhoods, weight, transpose_b=True), self.bias)
        added = ACTIVATIONS[self.spec.activation](noise.at("convolution").drop(convolved, self.spec.dropout))
        return self.norm(tf.cast(stream, tf.float32) + tf.cast(added, tf.float32))
