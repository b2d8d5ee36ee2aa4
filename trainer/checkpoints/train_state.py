"""All that training changes, as whole tensors by name. It is the same however the devices hold it."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.layers.parameters import Parameter
from trainer.optim.optimizer import Updater
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore, snapshot

Shape = tuple[int, ...]
ValueOf = Callable[[str, Shape], np.ndarray]
_WEIGHTS = "weights"


class State:
    def __init__(self, updater: Updater, store: ParameterStore) -> None:
        self.updater = updater
        self.store = store
        self.runtime = store.runtime

    def _buffers(self) -> Iterator[tuple[str, FlatParameter, tf.Variable]]:
        """Each one's kind, which is "weights" or a moment's name, its flat parameter and its variable."""
        for flat, weights in self.store.variables.items():
            if flat.trains:
                yield _WEIGHTS, flat, weights
                yield from ((kind, flat, moment) for kind, moment in self.updater.moments[flat.name].items())

    def read(self) -> dict[str, np.ndarray]:
        """A copy on the chief. The other workers must call it too, and keep nothing."""
        arrays: dict[str, np.ndarray] = {}
        for kind, flat, variable in self._buffers():
            arrays |= {f"{kind}/{path}": each for path, each in self.store.read(flat, variable).items()}
        if self.runtime.is_chief:
            arrays |= {
                name: snapshot(self.store.copies_of(each)[0]) for name, each in self.updater.scalars.items()
            }
        return arrays

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Empties `arrays` as it goes, so that the host's copy shrinks while the devices' is made."""

        def stored(name: str, shape: Shape) -> np.ndarray:
            if name not in arrays or arrays[name].shape != shape:
                raise UserError(f"The checkpoint has no {name} of shape {shape}: it is another model's.")
            return arrays.pop(name)

        for kind, flat, variable in self._buffers():
            self._write(kind, flat, variable, stored)
        for name, scalar in self.updater.scalars.items():
            # A run in another precision has stored no loss scale.
            if name in arrays or not name.startswith("loss_scale/"):
                scalar.assign(stored(name, ()))

    def take_chiefs_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Needs no shared disk: the chief's `arrays` go through the collective, one at a time."""

        def from_chief(name: str, shape: Shape) -> np.ndarray:
            own = arrays[name] if self.runtime.is_chief else np.zeros(shape, np.float32)
            return self.runtime.broadcast(own)

        for kind, flat, variable in self._buffers():
            if kind == _WEIGHTS:
                self._write(kind, flat, variable, from_chief)

    def _write(self, kind: str, flat: FlatParameter, variable: tf.Variable, value_of: ValueOf) -> None:
        def of_parameter(parameter: Parameter) -> np.ndarray:
            # Adafactor's moments are smaller than their weight.
            shape = tuple(variable.shape) if flat.keeps_shape else parameter.shape
            return value_of(f"{kind}/{parameter.path}", shape)

        self.store.write(flat, variable, of_parameter)

    def forget_updates(self) -> None:
        """Puts everything but the weights back to before step 1."""
        moments = [variable for kind, _, variable in self._buffers() if kind != _WEIGHTS]
        for variable in (*moments, *self.updater.scalars.values()):
            for copy in self.store.copies_of(variable):
                with tf.device(copy.device):
                    copy.assign(tf.zeros(copy.shape, copy.dtype))
        self.updater.loss_scale.reset()
