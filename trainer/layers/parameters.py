"""How blocks make their weights: where each is filed, whether it trains, and in which type."""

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


class Parameter:
    """A weight, which ops read like a tensor. A new one is `mean` plus normal noise of deviation `std`.

    It has no storage of its own: its values lie in a flat buffer, which may be sharded over the replicas.
    """

    def __init__(
        self,
        path: str,
        shape: tuple[int, ...],
        dtype: str | tf.DType = "float32",
        trains: bool = True,
        mean: float = 0.0,
        std: float = 0.0,
        used_as: str = "float32",
        variable: tf.Variable | None = None,
    ) -> None:
        self.path = path
        self.shape = shape
        self.size = math.prod(shape)
        self.dtype = tf.as_dtype(dtype)
        self.trains = trains
        self.mean = mean
        self.std = std
        self.used_as = tf.as_dtype(used_as)  # the type that it is cast to wherever it is read
        self.variable = variable  # only for a user's own Keras layer, which reads it directly
        self.read: Callable[[], tf.Tensor] | None = None  # for use outside `bound`, unless it is sharded

    def values(self) -> tf.Tensor:
        """In its own shape, or flat if they were cut from a buffer."""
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
def bound(tensors: Mapping[Parameter, tf.Tensor]) -> Iterator[None]:
    """While it is open, this thread reads each of these parameters as its tensor."""
    token = _bound.set({**_bound.get({}), **tensors})
    try:
        yield
    finally:
        _bound.reset(token)


class LoraSize(NamedTuple):
    rank: int
    scale: float


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters, beside which the model's other weights are frozen."""

    rank: int
    scale: float = 1.0
    dropout: float = 0.0
    targets: frozenset[str] | None = None  # the paths of projections; None is all of them
    sizes: Mapping[str, LoraSize] = field(default_factory=dict)  # by path, in place of `rank` and `scale`
    trained_tables: frozenset[str] = frozenset()  # the paths of token tables that train in full

    def adapts(self, path: str) -> bool:
        return self.targets is None or path in self.targets

    def size_at(self, path: str) -> LoraSize:
        return self.sizes.get(path, LoraSize(self.rank, self.scale))


# By the path of a frozen token table: the ids of the rows that train all the same.
TokenRows = Mapping[str, tuple[int, ...]]
TOKEN_ROWS = "token_rows"  # the weight that holds those rows


def is_adapter_weight(path: str) -> bool:
    """Whether an export merges it into the weight beside it."""
    return path.endswith((".lora_a", ".lora_b", f".{TOKEN_ROWS}"))


@dataclass(frozen=True)
class Site:
    """A place in the model, with the choices that hold there and below."""

    dtype: str = "float32"
    init_std: float | None = 0.02  # None scales each matrix by its fan-in
    trains: bool = True
    lora: Lora | None = None
    frozen: bool = False  # the whole model, as a teacher is
    token_rows: TokenRows = field(default_factory=dict)
    path: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)

    def at(self, name: str | int) -> "Site":
        return replace(self, path=f"{self.path}{name}.")

    def training(self, trains: bool) -> "Site":
        return replace(self, trains=trains)


class Part(keras.layers.Layer):
    """A layer that declares its weights at once and does its own casts."""

    def __init__(self, site: Site) -> None:
        # Numbered names would differ from one start to the next, and so miss the compilation cache.
        super().__init__(name=type(self).__name__.lower(), dtype="float32", autocast=False)
        self.site = site
        self.built = True

    def weight_named(
        self,
        name: str,
        shape: tuple[int, ...],
        *,
        mean: float = 0.0,
        std: float = 0.0,
        adapter: bool = False,
        used_as: str = "float32",
    ) -> Parameter:
        site = self.site
        path = site.path + name
        frozen_base = site.frozen or (site.lora is not None and not adapter)
        trains = site.trains and not frozen_base
        dtype = site.dtype if frozen_base and len(shape) == 2 else "float32"
        site.parameters[path] = Parameter(path, shape, dtype, trains, mean, std, used_as)
        return site.parameters[path]
