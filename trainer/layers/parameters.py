"""How layers declare their weights: each one's path, dtype, initialisation, and whether it trains."""

import contextlib
import contextvars
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.layers.quantization.format import Quantization


@dataclass(eq=False)
class Parameter:
    """A weight that ops can read like a tensor. It is initialised from a normal with `mean` and `std`.

    It has no storage of its own: its values lie in a `FlatParameter`, which may be sharded over the replicas.
    """

    path: str
    shape: tuple[int, ...]
    dtype: tf.DType = tf.float32
    trains: bool = True
    mean: float = 0.0
    std: float = 0.0
    used_as: tf.DType = tf.float32  # every reader casts it to this dtype
    variable: tf.Variable | None = None  # only for a user's own Keras layer, which reads it directly
    read: Callable[[], tf.Tensor] | None = None  # reads it outside `bind_parameters`; None if it is sharded
    packed: "Parameter | None" = None  # for a 4-bit matrix, the vector of bytes that the devices hold instead

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        self.dtype = tf.as_dtype(self.dtype)
        self.used_as = tf.as_dtype(self.used_as)

    @property
    def held(self) -> "Parameter":
        """The form in which the devices hold this weight."""
        return self.packed or self

    def values(self) -> tf.Tensor:
        """The current values. They are one-dimensional if they were cut from a flat buffer."""
        tensors = _bound.get({})
        if self in tensors:
            return tensors[self]
        if self.read is None:
            raise UserError(
                f"The weight {self.path} is sharded, and was read where it has not been gathered. "
                'Reach it by calling the model inside the task, or set Hardware.sharding="none".'
            )
        return self.read()

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        values = self.values()
        return values if values.shape == self.shape else tf.reshape(values, self.shape)

    def draw(self, seed: int) -> np.ndarray:
        generator = np.random.default_rng([seed, zlib.crc32(self.path.encode())])
        return self.mean + self.std * generator.standard_normal(self.shape, dtype=np.float32)


_bound: contextvars.ContextVar[Mapping[Parameter, tf.Tensor]] = contextvars.ContextVar("bound")


@contextlib.contextmanager
def bind_parameters(tensors: Mapping[Parameter, tf.Tensor]) -> Iterator[None]:
    """Makes this thread read each parameter as the given tensor, like torch.func.functional_call."""
    token = _bound.set({**_bound.get({}), **tensors})
    try:
        yield
    finally:
        _bound.reset(token)


_adapters_enabled = contextvars.ContextVar("adapters_enabled", default=True)
are_adapters_enabled = _adapters_enabled.get


@contextlib.contextmanager
def disable_adapters(disable: bool = True) -> Iterator[None]:
    """What this thread traces meanwhile runs the base model alone, as under PEFT's `disable_adapter`."""
    token = _adapters_enabled.set(not disable)
    try:
        yield
    finally:
        _adapters_enabled.reset(token)


class LoraSize(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    """LoRA settings. The model's other weights are frozen. `Linear` applies the adapters."""

    rank: int
    scale: float = 1.0
    dropout: float = 0.0
    targets: frozenset[str] | None = None  # paths of linear layers; None means all of them
    sizes: Mapping[str, LoraSize] = field(default_factory=dict)  # per-path overrides of `rank` and `scale`
    trained_tables: frozenset[str] = frozenset()  # the paths of token tables that train in full

    def adapts(self, path: str) -> bool:
        return self.targets is None or path in self.targets

    def size_at(self, path: str) -> LoraSize:
        return self.sizes.get(path, LoraSize(self.rank, self.scale))

    def with_prefix(self, prefix: str) -> "Lora":
        return replace(
            self,
            targets=self.targets and frozenset(prefix + path for path in self.targets),
            sizes={prefix + path: size for path, size in self.sizes.items()},
            trained_tables=frozenset(prefix + path for path in self.trained_tables),
        )


# For the path of each frozen embedding table, the token ids whose rows are trained nevertheless.
TokenRows = Mapping[str, tuple[int, ...]]
TOKEN_ROWS = "token_rows"  # the weight that holds those rows


def is_adapter_weight(path: str) -> bool:
    """Whether an export merges this weight into its layer's base weight."""
    return path.endswith((".lora_a", ".lora_b", f".{TOKEN_ROWS}"))


@dataclass(frozen=True)
class Scope:
    """A path in the model, with the settings that every module under that path inherits."""

    dtype: str = "float32"
    init_std: float | None = 0.02  # None scales each matrix by its fan-in
    trains: bool = True
    lora: Lora | None = None
    frozen: bool = False  # whether the whole model is frozen, as a teacher is
    token_rows: TokenRows = field(default_factory=dict)
    quantization: Quantization | None = None
    path: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)

    def at(self, name: str | int) -> "Scope":
        return replace(self, path=f"{self.path}{name}.")

    def training(self, trains: bool) -> "Scope":
        return replace(self, trains=trains)


class Module(keras.layers.Layer):
    """A Keras layer that declares its weights in its constructor and does its own casts."""

    def __init__(self, scope: Scope) -> None:
        # Keras' numbered names would differ between runs, and so miss the compilation cache.
        super().__init__(name=type(self).__name__.lower(), dtype="float32", autocast=False)
        self.scope = scope
        self.built = True

    def add_parameter(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        mean: float = 0.0,
        std: float = 0.0,
        adapter: bool = False,
        used_as: str = "float32",
    ) -> Parameter:
        scope = self.scope
        path = scope.path + name
        frozen_base = scope.frozen or (scope.lora is not None and not adapter)
        trains = scope.trains and not frozen_base
        dtype = scope.dtype if frozen_base and len(shape) == 2 else "float32"
        scope.parameters[path] = Parameter(path, shape, dtype, trains, mean, std, used_as)
        return scope.parameters[path]

    def add_quantized_parameter(self, name: str, shape: tuple[int, ...], *, std: float) -> Parameter:
        """Adds a frozen 4-bit matrix. Ops read only its `packed` bytes."""
        assert self.scope.quantization
        path = self.scope.path + name
        size = self.scope.quantization.format.packed_size(math.prod(shape))
        packed = Parameter(path, (size,), tf.uint8, trains=False, used_as=tf.uint8)
        self.scope.parameters[path] = Parameter(path, shape, tf.uint8, trains=False, std=std, packed=packed)
        return self.scope.parameters[path]
