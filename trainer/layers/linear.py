"""Linear layers, with their LoRA adapters. Weights have PyTorch's names and layout."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.parameters import Module, Scope, are_adapters_enabled
from trainer.layers.quantization.matmul import quantized_matmul
from trainer.tracing.functions import in_xla_context


def with_bias(values: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    if bias is None:
        return values
    if values.dtype == tf.bfloat16 and not in_xla_context():
        # TensorFlow's own kernel would sum the bias's gradient over the tokens in bfloat16.
        return tf.cast(with_bias(tf.cast(values, tf.float32), bias), tf.bfloat16)
    return tf.nn.bias_add(values, tf.cast(bias, values.dtype))


def float32_product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Multiplies by the transpose of `right`. Both are in half precision, and there is no gradient."""
    # Only XLA has a half-precision matmul with a float32 result. The casts below give the same numbers, but
    # XLA does not fuse them into such a matmul, so a T4's tensor cores would stay idle.
    if in_xla_context():
        return tf.raw_ops.BatchMatMulV3(x=left, y=right, Tout=tf.float32, adj_y=True)
    return tf.matmul(tf.cast(left, tf.float32), tf.cast(right, tf.float32), transpose_b=True)


@dataclass(frozen=True)
class Product:
    """A linear layer's output before its bias is added, so that a fused kernel can add it."""

    values: tf.Tensor
    bias: tf.Tensor | None

    def biased(self) -> tf.Tensor:
        return with_bias(self.values, self.bias)

    def halves(self) -> list["Product"]:
        biases = (None, None) if self.bias is None else tf.split(self.bias, 2)
        return list(map(Product, tf.split(self.values, 2, axis=1), biases))


class Linear(Module):
    """Like torch.nn.Linear, in the compute type. The scope may add a LoRA adapter, or ask for 4 bits."""

    def __init__(
        self,
        scope: Scope,
        inputs: int,
        outputs: int,
        bias: bool = True,
        gain: float = 1,
        wide: bool = False,
        experts: int = 1,
    ) -> None:
        super().__init__(scope)
        self.product_type = "float32" if wide else scope.dtype
        matrix = functools.partial(self.add_parameter, used_as=self.product_type)
        is_quantized = scope.quantization and scope.path in scope.quantization.paths
        add_weight = self.add_quantized_parameter if is_quantized else matrix
        self.weight = add_weight(
            "weight", (experts * outputs, inputs), std=scope.init_std or gain * inputs**-0.5
        )
        self.bias = self.add_parameter("bias", (outputs,)) if bias else None
        self.lora = scope.lora if scope.lora and scope.trains and scope.lora.adapts(scope.path) else None
        if self.lora:
            rank, self.lora_scale = self.lora.size_at(scope.path)
            self.lora_a = matrix("lora_a", (experts * rank, inputs), std=(3 * inputs) ** -0.5, adapter=True)
            self.lora_b = matrix("lora_b", (outputs, rank * experts), adapter=True)

    def _base_product(self, values: tf.Tensor) -> tf.Tensor:
        if self.weight.packed is None:
            return _multiply(values, self.weight)
        assert self.scope.quantization
        packed = tf.convert_to_tensor(self.weight.packed)
        return quantized_matmul(values, packed, self.scope.quantization.format, self.weight.shape)

    def product(self, values: tf.Tensor, noise: DropoutRng = NO_DROPOUT) -> Product:
        values = tf.cast(values, self.product_type)
        result = self._base_product(values)
        if self.lora and are_adapters_enabled():
            kept = noise.at(self.scope.path).drop(values, self.lora.dropout)
            result += _multiply(_multiply(kept, self.lora_a) * self.lora_scale, self.lora_b)
        return Product(result, self.bias)

    def call(self, values: tf.Tensor, *, noise: DropoutRng = NO_DROPOUT) -> tf.Tensor:
        return self.product(values, noise).biased()


def _multiply(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return tf.matmul(values, tf.cast(weight, values.dtype), transpose_b=True)


def _can_join(layers: Sequence[Linear]) -> bool:
    """Whether to use one matmul. Joining the weights is free only where a cast copies them anyway."""
    are_plain = not any(layer.lora or layer.weight.packed for layer in layers)
    are_cast = all(layer.weight.dtype != layer.product_type for layer in layers)
    return len(layers) > 1 and are_plain and are_cast


def _joined_product(layers: Sequence[Linear], values: tf.Tensor) -> tf.Tensor:
    dtype = layers[0].product_type
    weight = tf.concat([tf.cast(layer.weight, dtype) for layer in layers], 0)
    return _multiply(tf.cast(values, dtype), weight)


def _split(layers: Sequence[Linear], joined: tf.Tensor) -> list[tf.Tensor]:
    return tf.split(joined, [layer.weight.shape[0] for layer in layers], axis=1)


def fused_linear(layers: Sequence[Linear], values: tf.Tensor, noise: DropoutRng) -> list[tf.Tensor]:
    """Applies several linear layers to one input, as for a fused QKV projection."""
    if not _can_join(layers):
        return [layer(values, noise=noise) for layer in layers]
    bias = None if layers[0].bias is None else tf.concat([layer.bias for layer in layers], 0)
    return _split(layers, with_bias(_joined_product(layers, values), bias))


def fused_products(layers: Sequence[Linear], values: tf.Tensor, noise: DropoutRng) -> list[Product]:
    """Like `fused_linear`, but leaves the biases for a kernel to add."""
    if not _can_join(layers):
        return [layer.product(values, noise) for layer in layers]
    parts = _split(layers, _joined_product(layers, values))
    return [Product(part, layer.bias) for part, layer in zip(parts, layers, strict=True)]
