"""Projections, norms, embeddings and activations. Weights have PyTorch's names and layout."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from trainer.layers.parameters import Part, Site


def _gelu_tanh(values: tf.Tensor) -> tf.Tensor:
    # The cube overflows float16 from 41 up, and its gradient would then be NaN.
    wide = tf.cast(values, tf.float32)
    return tf.cast(wide * tf.sigmoid(wide * (1.5957691216 + 0.0713548163 * tf.square(wide))), values.dtype)


def _gelu(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.nn.gelu(tf.cast(values, tf.float32)), values.dtype)


def _silu(values: tf.Tensor) -> tf.Tensor:
    return values * tf.sigmoid(values)


ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": tf.nn.relu,
    "silu": _silu,
    "swish": _silu,
    "tanh": tf.tanh,
}


class Dense(Part):
    """A projection in the compute type, with a low-rank adapter where the site asks for one."""

    def __init__(
        self, site: Site, inputs: int, outputs: int, bias: bool = True, gain: float = 1.0, wide: bool = False
    ) -> None:
        super().__init__(site)
        self.product_type = "float32" if wide else site.dtype
        self.weight = self.weight_named("weight", (outputs, inputs), std=site.init_std or gain * inputs**-0.5)
        self.bias = self.weight_named("bias", (outputs,)) if bias else None
        self.adapted = bool(site.lora_rank) and site.trains
        if self.adapted:
            rank = site.lora_rank
            self.lora_a = self.weight_named("lora_a", (rank, inputs), std=(3 * inputs) ** -0.5, adapter=True)
            self.lora_b = self.weight_named("lora_b", (outputs, rank), adapter=True)

    def call(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.cast(values, self.product_type)
        result = _project(values, self.weight, self.bias)
        if self.adapted:
            result += _project(_project(values, self.lora_a) * self.site.lora_scale, self.lora_b)
        return result


def _project(values: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
    product = tf.matmul(values, tf.cast(weight, values.dtype), transpose_b=True)
    return product if bias is None else tf.nn.bias_add(product, tf.cast(bias, values.dtype))


def project_together(layers: Sequence[Dense], values: tf.Tensor) -> list[tf.Tensor]:
    """Several projections of one input. In half precision they are one product, as the cast copies anyway."""
    first = layers[0]
    if first.product_type == "float32" or first.adapted:
        return [layer(values) for layer in layers]
    weight = tf.concat([tf.cast(layer.weight, first.product_type) for layer in layers], 0)
    bias = None if first.bias is None else tf.concat([layer.bias for layer in layers], 0)
    joined = _project(tf.cast(values, first.product_type), weight, bias)
    return tf.split(joined, [layer.weight.shape[0] for layer in layers], axis=1)


class Norm(Part):
    """Layer norm, or RMS norm when not `centred`. Computed in float32, returned in the compute type."""

    def __init__(self, site: Site, width: int, epsilon: float, centred: bool = True) -> None:
        super().__init__(site)
        self.epsilon = epsilon
        self.weight = self.weight_named("weight", (width,), mean=1.0)
        self.bias = self.weight_named("bias", (width,)) if centred else None

    def call(self, values: tf.Tensor) -> tf.Tensor:
        values = tf.cast(values, tf.float32)
        if self.bias is not None:
            values -= tf.reduce_mean(values, -1, keepdims=True)
        variance = tf.reduce_mean(tf.square(values), -1, keepdims=True)
        values = values * tf.math.rsqrt(variance + self.epsilon) * self.weight
        return tf.cast(values if self.bias is None else tf.nn.bias_add(values, self.bias), self.site.dtype)


class Table(Part):
    """An embedding table, read in float32."""

    def __init__(self, site: Site, entries: int, width: int, std: float = 1.0) -> None:
        super().__init__(site)
        self.weight = self.weight_named("weight", (entries, width), std=site.init_std or std)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # Gathering from the variable itself would switch it to a copy on every later read.
        return tf.cast(tf.gather(tf.convert_to_tensor(self.weight), ids), tf.float32)
