"""How blocks make their weights: where each is filed, whether it trains, and in which type."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import keras
import numpy as np
import tensorflow as tf

from trainer.errors import UserError


def snapshot(variable: tf.Variable) -> np.ndarray:
    """A variable's value. On a CPU it shares the buffer, which TensorFlow copies before its next write."""
    with tf.device("/device:CPU:0"):
        value = tf.identity(tf.convert_to_tensor(variable))
    return np.asarray(memoryview(value)) if value.shape.rank and value.dtype == tf.float32 else value.numpy()


def is_sharded(level: str, trains: bool) -> bool:
    """Whether a weight of ours is cut into parts at a level of `Hardware.sharding`."""
    return level == "full" or (level == "optimizer" and trains)


class Borrowed:
    """In the place of a sharded weight's variable. Ops read it as the tensor that it stands for just now."""

    def __init__(self, path: str, shape: tuple[int, ...], dtype: str, trainable: bool) -> None:
        self.path = path
        self.shape = tf.TensorShape(shape)
        self.dtype = tf.as_dtype(dtype)
        self.trainable = trainable
        self._tensor: tf.Tensor | None = None

    @contextlib.contextmanager
    def standing_for(self, tensor: tf.Tensor) -> Iterator[None]:
        before = self._tensor
        self._tensor = tensor
        try:
            yield
        finally:
            self._tensor = before

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        if self._tensor is None:
            raise UserError(
                f"The weight {self.path} is sharded, and was read where it has not been gathered. "
                'Reach it by calling the model inside the task, or set Hardware.sharding="none".'
            )
        return self._tensor


@dataclass(frozen=True)
class Parameter:
    """A weight. A new one is `mean` plus normal noise of deviation `std`."""

    path: str
    variable: tf.Variable  # or, for a sharded weight, a Borrowed
    trains: bool
    mean: float = 0.0
    std: float = 0.0
    used_as: str = "float32"  # the type that it is cast to wherever it is read

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.variable, Borrowed)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variable.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def draw(self, seed: int) -> np.ndarray:
        generator = np.random.default_rng([seed, zlib.crc32(self.path.encode())])
        return self.mean + self.std * generator.standard_normal(self.shape, dtype=np.float32)

    def assign(self, value: np.ndarray) -> None:
        self.variable.assign(value.astype(self.variable.dtype.as_numpy_dtype, copy=False))


@dataclass(frozen=True)
class Lora:
    """Low-rank adapters, beside which the model's other weights are frozen."""

    rank: int
    scale: float = 1.0
    dropout: float = 0.0
    targets: frozenset[str] | None = None  # the paths of projections; None is all of them

    def adapts(self, path: str) -> bool:
        return self.targets is None or path in self.targets


@dataclass(frozen=True)
class Site:
    """A place in the model, with the choices that hold there and below."""

    dtype: str = "float32"
    init_std: float | None = 0.02  # None scales each matrix by its fan-in
    trains: bool = True
    lora: Lora | None = None
    frozen: bool = False  # the whole model, as a teacher is
    sharding: str = "none"
    path: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)

    def at(self, name: str | int) -> "Site":
        return replace(self, path=f"{self.path}{name}.")

    def training(self, trains: bool) -> "Site":
        return replace(self, trains=trains)


class Part(keras.layers.Layer):
    """A layer that makes its weights at once and does its own casts."""

    def __init__(self, site: Site) -> None:
        # Numbered names would have TensorFlow build a kernel for each variable on each replica.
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
    ) -> tf.Variable | Borrowed:
        site = self.site
        path = site.path + name
        frozen_base = site.frozen or (site.lora is not None and not adapter)
        trains = site.trains and not frozen_base
        dtype = site.dtype if frozen_base and len(shape) == 2 else "float32"
        if is_sharded(site.sharding, trains):
            weight = Borrowed(path, shape, dtype, trains)
        else:
            weight = self.add_weight(
                name=name, shape=shape, initializer="zeros", dtype=dtype, trainable=trains, autocast=False
            ).value
        site.parameters[path] = Parameter(path, weight, trains, mean, std, used_as)
        return weight
