"""The weights and optimizer state as tensors by name, however the devices' buffers cut them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from trainer.checkpoints.array_files import Piece
from trainer.layers.parameters import Parameter
from trainer.optim.optimizer import Optimizer
from trainer.parallel.flat_params import FlatParameter
from trainer.parallel.store import ParameterStore, snapshot

_WEIGHTS = "weights"


@dataclass(frozen=True, eq=False)
class Buffer:
    """A variable that training changes."""

    kind: str  # "weights", or the name of an optimizer's moment
    flat: FlatParameter
    variable: tf.Variable

    @property
    def holds_weights(self) -> bool:
        return self.kind == _WEIGHTS

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Its tensors' shapes, by their names in a checkpoint."""
        if self.flat.keeps_shape:  # Adafactor's moments are smaller than their weight.
            return {self.name_of(self.flat.parameters[0]): tuple(self.variable.shape)}
        return {self.name_of(parameter): parameter.shape for parameter in self.flat.parameters}

    def name_of(self, parameter: Parameter) -> str:
        return f"{self.kind}/{parameter.path}"


class TrainState:
    def __init__(self, optimizer: Optimizer, store: ParameterStore) -> None:
        self.optimizer = optimizer
        self.store = store
        self.runtime = store.runtime

    def buffers(self) -> list[Buffer]:
        return [
            Buffer(kind, flat, variable)
            for flat, weights in self.store.variables.items()
            if flat.trains
            for kind, variable in ({_WEIGHTS: weights} | self.optimizer.moments[flat.name]).items()
        ]

    def sharded_state_dict(self) -> dict[str, np.ndarray | Piece]:
        """Copies this worker's shards to its host, with no collective. The chief adds what is not sharded."""
        state: dict[str, np.ndarray | Piece] = {}
        for buffer in self.buffers():
            if not buffer.flat.is_sharded:
                state |= self._read_whole(buffer)
                continue
            for span, values in self.store.read_local_spans(buffer.flat, buffer.variable):
                shape = span.parameter.shape
                is_whole = values.size == span.parameter.size
                piece = values.reshape(shape) if is_whole else Piece(values, span.in_weight.start, shape)
                state[buffer.name_of(span.parameter)] = piece
        return state | self._read_scalars()

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies all the state to the chief's host, so it suits small models. Every worker must call it."""
        arrays: dict[str, np.ndarray] = {}
        for buffer in self.buffers():
            arrays |= self._read_whole(buffer)
        return arrays | self._read_scalars()

    def _read_whole(self, buffer: Buffer) -> dict[str, np.ndarray]:
        by_path = self.store.read(buffer.flat, buffer.variable)
        return {f"{buffer.kind}/{path}": array for path, array in by_path.items()}

    def _read_scalars(self) -> dict[str, np.ndarray]:
        scalars = self.optimizer.scalars if self.runtime.is_chief else {}
        return {name: snapshot(self.store.copies_of(scalar)[0]) for name, scalar in scalars.items()}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        """The inverse of `state_dict`. Every worker must be given all the arrays."""
        for buffer in self.buffers():
            self.write_whole(buffer, arrays)
        for name, scalar in self.optimizer.scalars.items():
            scalar.assign(arrays[name])

    def write_whole(self, buffer: Buffer, arrays: Mapping[str, np.ndarray]) -> None:
        self.store.write(buffer.flat, buffer.variable, lambda parameter: arrays[buffer.name_of(parameter)])

    def write_parts(self, buffer: Buffer, read: Callable[[str, slice], np.ndarray]) -> None:
        """`read` gives a run of a tensor's values. It is asked only for those that this worker holds."""
        if buffer.flat.keeps_shape:
            (name,) = buffer.shapes
            shape = buffer.variable.shape
            self.write_whole(buffer, {name: read(name, slice(0, shape.num_elements())).reshape(shape)})
        else:
            self.store.write_spans(
                buffer.flat,
                buffer.variable,
                lambda span: read(buffer.name_of(span.parameter), span.in_weight),
            )

    def reset_optimizer(self) -> None:
        """Resets the optimizer's state and the loss scale. The weights stay as they are."""
        moments = [buffer.variable for buffer in self.buffers() if not buffer.holds_weights]
        for variable in (*moments, *self.optimizer.scalars.values()):
            for copy in self.store.copies_of(variable):
                with tf.device(copy.device):
                    copy.assign(tf.zeros(copy.shape, copy.dtype))
        self.optimizer.loss_scale.reset()
