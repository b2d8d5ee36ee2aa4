"""A sparse feed-forward layer: a top-k router, stacked experts, and perhaps a shared expert."""

import functools
from dataclasses import replace

import tensorflow as tf

from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import take_rows
from trainer.layers.linear import Linear, Product
from trainer.layers.mlp import MLP
from trainer.layers.moe.groups import Groups, TiledGroups
from trainer.layers.operations import Operations
from trainer.layers.parameters import Module, Scope, are_adapters_enabled
from trainer.layers.quantization.matmul import dequantize
from trainer.layers.spec import BlockSpec
from trainer.tracing.functions import in_xla_context


class GroupedLinear(Linear):
    """A matrix for each expert, one below the other. Its LoRA matrices have PEFT's layout for experts."""

    def __init__(self, scope: Scope, inputs: int, outputs: int, experts: int) -> None:
        super().__init__(scope, inputs, outputs, bias=False, experts=experts)
        self.sizes = (experts, outputs, inputs)

    def multiply(self, values: tf.Tensor, groups: Groups) -> tf.Tensor:
        experts, outputs, inputs = self.sizes
        dtype = values.dtype
        if self.weight.packed is None:
            result = groups.matmul(values, tf.reshape(tf.cast(self.weight, dtype), self.sizes))
        else:
            assert self.scope.quantization
            form = self.scope.quantization.format
            make_weights = functools.partial(dequantize, format=form, shape=self.sizes, dtype=dtype)
            result = groups.matmul(values, tf.convert_to_tensor(self.weight.packed), make_weights)
        if not (self.lora and are_adapters_enabled()):
            return result
        down = tf.reshape(tf.cast(self.lora_a, dtype), [experts, -1, inputs])
        up = tf.transpose(tf.reshape(tf.cast(self.lora_b, dtype), [outputs, -1, experts]), [2, 0, 1])
        return result + groups.matmul(groups.matmul(values, down) * self.lora_scale, up)


class MixtureOfExperts(Module):
    def __init__(self, scope: Scope, block: BlockSpec) -> None:
        super().__init__(scope)
        assert block.experts
        self.spec = spec = block.experts
        self.activation = block.activation
        width = block.hidden_size
        # As in transformers, the router is no linear layer, so neither LoRA nor quantisation reaches it.
        self.router = Module(scope.at("router")).add_parameter("weight", (spec.count, width), std=0.02)
        self.gate_up = GroupedLinear(scope.at("experts.gate_up"), width, 2 * spec.size, spec.count)
        self.down = GroupedLinear(scope.at("experts.down"), spec.size, width, spec.count)
        if spec.shared_size:
            self.shared = MLP(scope.at("shared"), replace(block, intermediate_size=spec.shared_size))
            self.shared_gate = Linear(scope.at("shared_gate"), width, 1, bias=False)

    def run(
        self, hidden: tf.Tensor, noise: DropoutRng, operations: Operations, is_real: tf.Tensor | None
    ) -> tuple[Product, tf.Tensor | None]:
        """With `is_real`, it also sums those tokens' choices and probabilities, as [2, experts]."""
        spec = self.spec
        logits = tf.matmul(tf.cast(hidden, tf.float32), tf.cast(self.router, tf.float32), transpose_b=True)
        probabilities = tf.nn.softmax(logits)
        shares, chosen = tf.math.top_k(probabilities, spec.per_token)
        if spec.normalises_shares:
            shares /= tf.reduce_sum(shares, 1, keepdims=True)
        groups = (TiledGroups if in_xla_context() else Groups)(tf.reshape(chosen, [-1]), spec.count)
        inputs = take_rows(hidden, groups.assignments // spec.per_token)
        halves = Product(self.gate_up.multiply(inputs, groups), None).halves()
        inner = operations.activate(halves, self.activation, None, self.scope.dtype)
        outputs = take_rows(self.down.multiply(inner, groups), tf.reshape(groups.rows, [-1, spec.per_token]))
        total = tf.reduce_sum(tf.cast(outputs, tf.float32) * shares[..., None], 1)
        if spec.shared_size:
            gate = tf.sigmoid(tf.cast(self.shared_gate(hidden, noise=noise), tf.float32))
            total += gate * tf.cast(self.shared.product(hidden, noise, operations).biased(), tf.float32)
        product = Product(tf.cast(total, self.scope.dtype), None)
        if is_real is None:
            return product, None
        counts = tf.math.unsorted_segment_sum(
            is_real[:, None] * tf.ones([spec.per_token]), chosen, spec.count
        )
        return product, tf.stack([counts, tf.reduce_sum(probabilities * is_real[:, None], 0)])
