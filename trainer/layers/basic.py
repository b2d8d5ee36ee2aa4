"""Projections, norms, embeddings and activations. Weights have PyTorch's names and layout."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.kernels.norm.call import Normalisation
from trainer.layers.dropout import NO_DROPOUT, DropoutRng
from trainer.layers.parameters import TOKEN_ROWS, Part, Site
from trainer.layers.spec import NormSpec
from trainer.tracing.functions import in_xla_context


def _gelu_tanh(values: tf.Tensor) -> tf.Tensor:
    # The cube overflows float16 for inputs above 40, which would make the gradient NaN.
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


def soft_capped(values: tf.Tensor, cap: float | None) -> tf.Tensor:
    return values if cap is None else cap * tf.tanh(values / cap)


def with_bias(values: tf.Tensor, bias: tf.Tensor | None) -> tf.Tensor:
    if bias is None:
        return values
    if values.dtype == tf.bfloat16 and not in_xla_context():
        # TensorFlow's own kernel would sum the bias's gradient over the tokens in bfloat16.
        return tf.cast(with_bias(tf.cast(values, tf.float32), bias), tf.bfloat16)
    return tf.nn.bias_add(values, tf.cast(bias, values.dtype))


def take_rows(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    # The reshape makes the gather's sparse gradient dense, which kernels and recomputation need.
    return tf.gather(tf.reshape(values, [-1, values.shape[-1]]), rows)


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


class Dense(Part):
    """Like torch.nn.Linear, in the compute type, with a LoRA adapter where the scope asks for one."""

    def __init__(
        self, site: Site, inputs: int, outputs: int, bias: bool = True, gain: float = 1, wide: bool = False
    ) -> None:
        super().__init__(site)
        self.product_type = "float32" if wide else site.dtype
        matrix = functools.partial(self.weight_named, used_as=self.product_type)
        self.weight = matrix("weight", (outputs, inputs), std=site.init_std or gain * inputs**-0.5)
        self.bias = self.weight_named("bias", (outputs,)) if bias else None
        self.lora = site.lora if site.lora and site.trains and site.lora.adapts(site.path) else None
        if self.lora:
            rank, self.lora_scale = self.lora.size_at(site.path)
            self.lora_a = matrix("lora_a", (rank, inputs), std=(3 * inputs) ** -0.5, adapter=True)
            self.lora_b = matrix("lora_b", (outputs, rank), adapter=True)

    def product(self, values: tf.Tensor, noise: DropoutRng = NO_DROPOUT) -> Product:
        values = tf.cast(values, self.product_type)
        result = _multiply(values, self.weight)
        if self.lora:
            kept = noise.at(self.site.path).drop(values, self.lora.dropout)
            result += _multiply(_multiply(kept, self.lora_a) * self.lora_scale, self.lora_b)
        return Product(result, self.bias)

    def call(self, values: tf.Tensor, *, noise: DropoutRng = NO_DROPOUT) -> tf.Tensor:
        return self.product(values, noise).biased()


def _multiply(values: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    return tf.matmul(values, tf.cast(weight, values.dtype), transpose_b=True)


def _can_join(layers: Sequence[Dense]) -> bool:
    """Whether to use one matmul. Joining the weights is free only where a cast copies them anyway."""
    return len(layers) > 1 and layers[0].product_type != "float32" and not any(layer.lora for layer in layers)


def _joined_product(layers: Sequence[Dense], values: tf.Tensor) -> tf.Tensor:
    dtype = layers[0].product_type
    weight = tf.concat([tf.cast(layer.weight, dtype) for layer in layers], 0)
    return _multiply(tf.cast(values, dtype), weight)


def _split(layers: Sequence[Dense], joined: tf.Tensor) -> list[tf.Tensor]:
    return tf.split(joined, [layer.weight.shape[0] for layer in layers], axis=1)


def project_together(layers: Sequence[Dense], values: tf.Tensor, noise: DropoutRng) -> list[tf.Tensor]:
    """Applies several linear layers to one input, as for a fused QKV projection."""
    if not _can_join(layers):
        return [layer(values, noise=noise) for layer in layers]
    bias = None if layers[0].bias is None else tf.concat([layer.bias for layer in layers], 0)
    return _split(layers, with_bias(_joined_product(layers, values), bias))


def products_together(layers: Sequence[Dense], values: tf.Tensor, noise: DropoutRng) -> list[Product]:
    """Like `fused_linear`, but leaves the biases for a kernel to add."""
    if not _can_join(layers):
        return [layer.product(values, noise) for layer in layers]
    parts = _split(layers, _joined_product(layers, values))
    return [Product(part, layer.bias) for part, layer in zip(parts, layers, strict=True)]


class Norm(Part):
    """LayerNorm or RMSNorm. It computes in float32 and returns the compute type."""

    def __init__(self, site: Site, width: int, spec: NormSpec) -> None:
        super().__init__(site)
        self.spec = spec
        self.weight = self.weight_named("weight", (width,), mean=1.0 - spec.offset)
        self.bias = self.weight_named("bias", (width,)) if spec.centred and spec.bias else None

    @property
    def normalisation(self) -> Normalisation:
        spec = self.spec
        weight = tf.add(self.weight, spec.offset) if spec.offset else self.weight
        # `apply_norm` subtracts the mean only if there is a bias, so pass zeros.
        shift = tf.zeros(self.weight.shape) if spec.centred and not spec.bias else self.bias
        return Normalisation(weight, shift, spec.epsilon, self.site.dtype)

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return normalised(values, self.normalisation)


def normalised(values: tf.Tensor, by: Normalisation) -> tf.Tensor:
    values = tf.cast(values, tf.float32)
    if by.shift is not None:
        values -= tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(values), -1, keepdims=True)
    values = values * tf.math.rsqrt(variance + by.epsilon) * by.weight
    return tf.cast(with_bias(values, by.shift), by.dtype)


@dataclass(frozen=True)
class TrainedRows:
    """Trainable rows that replace some rows of a frozen embedding table, as PEFT's trainable tokens do."""

    ids: tuple[int, ...]
    values: tf.Tensor

    def put_into(self, table: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_update(table, [[each] for each in self.ids], self.values)


class Table(Part):
    """Like torch.nn.Embedding. Its output is float32."""

    def __init__(self, site: Site, entries: int, width: int, std: float = 1.0) -> None:
        if site.lora and site.path in site.lora.trained_tables:
            site = replace(site, lora=None)
        super().__init__(site)
        self.weight = self.weight_named("weight", (entries, width), std=site.init_std or std)
        self.rows = None
        if site.path in site.token_rows and not self.weight.trains:
            shape = (len(site.token_rows[site.path]), width)
            self.rows = Part(site.training(True)).weight_named(TOKEN_ROWS, shape, adapter=True)

    def trained_rows(self) -> TrainedRows | None:
        """The rows are rounded to the table's dtype, so training starts from the frozen model's outputs."""
        if self.rows is None:
            return None
        rounded = tf.cast(tf.convert_to_tensor(self.rows), self.weight.dtype)
        return TrainedRows(self.site.token_rows[self.site.path], tf.cast(rounded, tf.float32))

    def matrix(self) -> tf.Tensor:
        table = tf.cast(self.weight, tf.float32)
        rows = self.trained_rows()
        return table if rows is None else rows.put_into(table)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.cast(tf.gather(tf.convert_to_tensor(self.weight), ids), tf.float32)
        rows = self.trained_rows()
        if rows is None:
            return vectors
        # Gradients do not pass through frozen layers, so tied rows then learn only via the output head.
        values = rows.values if self.site.trains else tf.stop_gradient(rows.values)
        matches = ids[..., None] == tf.constant(rows.ids, ids.dtype)
        indices = tf.argmax(tf.cast(matches, tf.float32), -1, output_type=tf.int32)
        return tf.where(tf.reduce_any(matches, -1, keepdims=True), take_rows(values, indices), vectors)
