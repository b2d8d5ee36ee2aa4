"""The full state dict: weights and optimizer state as unsharded tensors by name, whatever the layout."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from trainer.errors import UserError
from trainer.layers.parameters import Parameter
from trainer.optim.optimizer import Optimizer
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore, snapshot

Shape = tuple[int, ...]
GetArray = Callable[[str, Shape], np.ndarray]
_WEIGHTS = "weights"


class TrainState:
    def __init__(self, optimizer: Optimizer, store: ParameterStore) -> None:
        self.optimizer = optimizer
        self.store = store
        self.runtime = store.runtime

    def _trained_buffers(self) -> Iterator[tuple[str, FlatParameter, tf.Variable]]:
        """Yields each trained buffer with its kind, which is "weights" or an optimizer moment's name."""
        for flat, weights in self.store.variables.items():
            if flat.trains:
                yield _WEIGHTS, flat, weights
                yield from (
                    (kind, flat, moment) for kind, moment in self.optimizer.moments[flat.name].items()
                )

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies the state to the chief's host. The other workers must call it too, and get nothing."""
        arrays: dict[str, np.ndarray] = {}
        for kind, flat, variable in self._trained_buffers():
            arrays |= {f"{kind}/{path}": each for path, each in self.store.read(flat, variable).items()}
        if self.runtime.is_chief:
            arrays |= {
                name: snapshot(self.store.copies_of(each)[0]) for name, each in self.optimizer.scalars.items()
            }
        return arrays

    def load_state_dict(self, arrays: dict[str, np.ndarray]) -> None:
        """Empties `arrays` as it goes, so that the host's copy shrinks while the devices' is made."""

        def pop_array(name: str, shape: Shape) -> np.ndarray:
            if name not in arrays or arrays[name].shape != shape:
                raise UserError(f"The checkpoint has no {name} of shape {shape}: it is another model's.")
            return arrays.pop(name)

        for kind, flat, variable in self._trained_buffers():
            self._write(kind, flat, variable, pop_array)
        for name, scalar in self.optimizer.scalars.items():
            # A run in another precision has stored no loss scale.
            if name in arrays or not name.startswith("loss_scale/"):
                scalar.assign(pop_array(name, ()))

    def broadcast_weights(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Loads the chief's `arrays` on every worker. They are broadcast, so no shared disk is needed."""

        def broadcast_array(name: str, shape: Shape) -> np.ndarray:
            own = arrays[name] if self.runtime.is_chief else np.zeros(shape, np.float32)
            return self.runtime.hosts.broadcast_array(own)

        for kind, flat, variable in self._trained_buffers():
            if kind == _WEIGHTS:
                self._write(kind, flat, variable, broadcast_array)

    def _write(self, kind: str, flat: FlatParameter, variable: tf.Variable, get_array: GetArray) -> None:
        def get_parameter(parameter: Parameter) -> np.ndarray:
            # Adafactor's moments are smaller than their weight.
            shape = tuple(variable.shape) if flat.keeps_shape else parameter.shape
            return get_array(f"{kind}/{parameter.path}", shape)

        self.store.write(flat, variable, get_parameter)

    def reset_optimizer(self) -> None:
        """Resets the optimizer's state and the loss scale. The weights stay as they are."""
        moments = [variable for kind, _, variable in self._trained_buffers() if kind != _WEIGHTS]
        for variable in (*moments, *self.optimizer.scalars.values()):
            for copy in self.store.copies_of(variable):
                with tf.device(copy.device):
                    copy.assign(tf.zeros(copy.shape, copy.dtype))
        self.optimizer.loss_scale.reset()
