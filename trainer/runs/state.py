"""All that training changes, as whole tensors by name. It is the same however the devices share it."""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.layers.parameters import Parameter, snapshot
from trainer.optim.updater import Updater
from trainer.runtime.devices import Runtime
from trainer.sharding.bundles import Bundle
from trainer.sharding.shards import Shards

Shape = tuple[int, ...]
ValueOf = Callable[[str, Shape], np.ndarray]


class State:
    def __init__(self, updater: Updater, shards: Shards | None, runtime: Runtime) -> None:
        self.updater = updater
        self.shards = shards
        self.runtime = runtime
        self._bundles = {bundle.name: bundle for bundle in shards.bundles} if shards else {}

    def _variables(self) -> Iterator[tuple[str, tf.Variable, str, Bundle | None]]:
        """Each one's name, itself, its kind such as "mean", and the bundle that it is a part of."""
        for name, variable in self.updater.state.items():
            kind, _, path = name.partition("/")
            yield name, variable, kind, self._bundles.get(path)

    def _local(self, variable: tf.Variable) -> tuple[tf.Variable, ...]:
        return self.runtime.strategy.experimental_local_results(variable)

    def read(self) -> dict[str, np.ndarray]:
        """A copy on the chief. In a sharded run the other workers must call it too, and keep nothing."""
        arrays: dict[str, np.ndarray] = {}
        for name, variable, kind, bundle in self._variables():
            if self.shards and bundle:
                found = {f"{kind}/{path}": each for path, each in self.shards.read(bundle, variable).items()}
                arrays |= found if self.runtime.is_chief else {}
            elif self.runtime.is_chief:
                arrays[name] = np.asarray(snapshot(self._local(variable)[0]))
        return arrays

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Empties `arrays` as it goes, so that the host's copy shrinks while the devices' is made."""

        def stored(name: str, shape: Shape) -> np.ndarray:
            if name not in arrays or arrays[name].shape != shape:
                raise UserError(f"The checkpoint has no {name} of shape {shape}: it is another model's.")
            return arrays.pop(name)

        # A run in another precision has stored no loss scale.
        self._write(stored, lambda name: name in arrays or not name.startswith("loss_scale/"))

    def take_chiefs_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Needs no shared disk: the chief's `arrays` go through the collective, one at a time."""

        def from_chief(name: str, shape: Shape) -> np.ndarray:
            own = arrays[name] if self.runtime.is_chief else np.zeros(shape, np.float32)
            return self.runtime.broadcast(own)

        self._write(from_chief, lambda name: name.startswith("weights/"))

    def _write(self, value_of: ValueOf, is_wanted: Callable[[str], bool]) -> None:
        def of_parameter(kind: str, parameter: Parameter) -> np.ndarray:
            return value_of(f"{kind}/{parameter.path}", parameter.shape)

        for name, variable, kind, bundle in self._variables():
            if not is_wanted(name):
                continue
            if self.shards and bundle:
                self.shards.write(bundle, variable, functools.partial(of_parameter, kind))
            else:
                variable.assign(value_of(name, tuple(variable.shape)))

    def forget_updates(self) -> None:
        """Puts everything but the weights back to before step 1."""
        for _, variable, kind, _ in self._variables():
            for copy in self._local(variable) if kind != "weights" else ():
                with tf.device(copy.device):
                    copy.assign(tf.zeros(copy.shape, copy.dtype))
        self.updater.loss_scale.reset()
