"""Puts a checkpoint on the devices. Each worker reads its own shards, or else gets them from the chief."""

import functools
from collections.abc import Sequence

import numpy as np

from trainer import storage
from trainer.checkpoints.format import MARKER
from trainer.checkpoints.reading import Checkpoint, StoredArrays
from trainer.checkpoints.store import CheckpointStore
from trainer.checkpoints.train_state import Buffer, TrainState
from trainer.checkpoints.workers import Workers
from trainer.errors import UserError


def load_state(state: TrainState, store: CheckpointStore, checkpoint: Checkpoint) -> None:
    """Every worker must call it. Damage is raised on all, and leaves the state partly loaded."""
    arrays = checkpoint.arrays
    _load_buffers(state, store, checkpoint, state.buffers())
    # A run in another precision has stored no loss scale.
    names = [name for name in state.optimizer.scalars if name in arrays or not name.startswith("loss_scale/")]
    _require_shapes(arrays, dict.fromkeys(names, ()))
    scalars = store.workers.run_on_chief(lambda: {name: arrays[name].item() for name in names})
    for name, value in scalars.items():
        state.optimizer.scalars[name].assign(value)


def load_weights(state: TrainState, store: CheckpointStore, checkpoint: Checkpoint) -> None:
    """Like `load_state`, but it neither reads nor changes the optimizer's state."""
    _load_buffers(state, store, checkpoint, [buffer for buffer in state.buffers() if buffer.holds_weights])


def _require_shapes(arrays: StoredArrays, shapes: dict[str, tuple[int, ...]]) -> None:
    for name, shape in shapes.items():
        if name not in arrays or arrays.shape_of(name) != shape:
            raise UserError(f"The checkpoint has no {name} of shape {shape}: it is another model's.")


def _load_buffers(
    state: TrainState, store: CheckpointStore, checkpoint: Checkpoint, buffers: Sequence[Buffer]
) -> None:
    workers = store.workers
    arrays = checkpoint.arrays
    for buffer in buffers:
        _require_shapes(arrays, buffer.shapes)

    def read_own_shards() -> bool:
        for buffer in buffers:
            state.write_parts(buffer, arrays.read)
        return True

    if all(workers.try_on_all(lambda: storage.exists(storage.join(arrays.folder, MARKER)))):
        if all(workers.try_on_all(read_own_shards)):
            return
        # Another worker failed. If the chief's files are intact, that worker sees only a copy of them.
        store.verify(checkpoint)
    for buffer in buffers:
        state.write_whole(buffer, _send_from_chief(workers, arrays, list(buffer.shapes)))


def _send_from_chief(workers: Workers, arrays: StoredArrays, names: list[str]) -> dict[str, np.ndarray]:
    read: dict[str, np.ndarray] = {}
    workers.run_on_chief(functools.partial(read.update, ((name, arrays[name]) for name in names)))
    if not workers.is_chief:
        read = {name: np.zeros(arrays.shape_of(name), arrays.dtype_of(name)) for name in names}
    return {name: workers.hosts.broadcast_array(array) for name, array in read.items()}
