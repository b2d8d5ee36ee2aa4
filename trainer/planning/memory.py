"""How much of a device's memory a training step needs, by the formula that docs/memory.md states."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from trainer import config
from trainer.layers.parameters import Parameter
from trainer.models.transformer import Transformer
from trainer.optim.rules import rule_for
from trainer.parallel.flat_params import FlatParameter, flatten_parameters
from trainer.planning.activations import MicroBatch, activation_bytes, expert_copy_bytes, generation_bytes

GIB = 2**30
# On a GPU, XLA gives cuBLAS 32 MiB, and takes about 140 MiB more while it tunes its kernels.
GPU_WORKSPACE = 192 * 2**20


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    weights: int
    moments: int
    gradients: int
    activations: int
    workspace: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.moments + self.gradients + self.activations + self.workspace


def _estimate_replicated(
    parameters: list[Parameter], optimizer: config.Optimizer | None, batch: MicroBatch, value_bytes: int
) -> Footprint:
    """The footprint of the weights that every device holds whole."""
    trained = [parameter for parameter in parameters if parameter.trains and optimizer]
    stored = sum(parameter.size * parameter.dtype.size for parameter in parameters)
    # Matrices are cast to the compute type for the products, and the copies live until the backward pass.
    cast = sum(
        parameter.size * value_bytes
        for parameter in parameters
        if ".blocks." in parameter.path
        and parameter.dtype.is_floating
        and parameter.dtype.size != value_bytes
    )
    moments = sum(
        4 * math.prod(shape)
        for parameter in trained
        for shape in rule_for(optimizer or config.Optimizer()).moment_shapes(parameter.shape).values()
    )
    gradients = sum(4 * parameter.size for parameter in trained)
    return Footprint(stored + cast, moments, gradients * (1 + batch.second_gradients), 0)


def _estimate_sharded(flats: list[FlatParameter], training: bool, batch: MicroBatch) -> tuple[Footprint, int]:
    """The footprint of the shards and what is gathered, and the bytes of accumulated gradients in it."""
    trained = [flat for flat in flats if flat.trains and training]
    shards = sum(flat.shard_size * flat.dtype.size for flat in flats)
    trained_shards = sum(4 * flat.shard_size for flat in trained)

    def at_once(among: list[FlatParameter], bytes_of: Callable[[FlatParameter], int]) -> int:
        """FSDP holds only the largest block at once, beside all that lies outside the blocks."""
        by_block: Counter[str | None] = Counter()
        for flat in among:
            by_block[flat.block if batch.sharding == "full" else None] += bytes_of(flat)
        return by_block.pop(None, 0) + max(by_block.values(), default=0)

    gathered = at_once(flats, lambda flat: flat.size * flat.gathered_as.size)
    # FSDP also holds the block that it is prefetching, and the shard of it that this replica sends.
    gathered += at_once(
        [flat for flat in flats if flat.block],
        lambda flat: (flat.size + flat.shard_size) * flat.gathered_as.size,
    )
    whole_gradients = at_once(trained, lambda flat: 4 * flat.size)
    accumulated = 0
    if batch.sharding == "full":
        accumulated = trained_shards * batch.second_gradients
        fresh = trained_shards + 2 * whole_gradients  # twice, while they are laid end to end
    elif batch.compiled or batch.second_gradients:
        accumulated = whole_gradients * batch.second_gradients
        fresh = whole_gradients + trained_shards
    else:
        # Op by op, a gathered weight is freed as its gradient is made, and that as soon as it is scattered.
        fresh = whole_gradients - gathered + max((4 * flat.size for flat in trained), default=0)
    return Footprint(shards + gathered, 2 * trained_shards, accumulated + fresh, 0), accumulated


def _dequantized_bytes(model: Transformer, batch: MicroBatch, value_bytes: int) -> int:
    """A 4-bit matrix is dequantised for each product. Those that share an input may exist together."""
    models = filter(None, [model, model.teacher])
    sizes = [parameter.size for each in models for parameter in each.parameters.values() if parameter.packed]
    # Op by op, the indices and two float32 arrays exist beside the result.
    bytes_a_value = value_bytes if batch.compiled else value_bytes + 10
    return 2 * bytes_a_value * max(sizes, default=0)


def footprint(model: Transformer, optimizer: config.Optimizer | None, batch: MicroBatch) -> Footprint:
    """With no optimizer, the footprint of evaluating."""
    value_bytes = 4 if model.tuning.precision == "float32" else 2
    flats = flatten_parameters(model.held, batch.sharding, batch.replicas, batch.keeps_shapes)
    whole = [parameter for flat in flats if not flat.is_sharded for parameter in flat.parameters]
    replicated = _estimate_replicated(whole, optimizer, batch, value_bytes)
    sharded_flats = [flat for flat in flats if flat.is_sharded]
    sharded, accumulated = _estimate_sharded(sharded_flats, optimizer is not None, batch)
    gradients = replicated.gradients + sharded.gradients
    one_set = sum(4 * parameter.size for parameter in model.trained)
    activations = activation_bytes(
        model, batch, value_bytes, min(gradients, one_set), sharded.gradients - accumulated
    )
    if model.teacher:
        # It runs first and keeps only its output, but its logits and their softmax lie beside the student's.
        activations += activation_bytes(model.teacher, replace(batch, kernels=()), value_bytes, 0, 0)
    activations += expert_copy_bytes(model, batch, value_bytes, optimizer is not None)
    generation = generation_bytes(model, batch, value_bytes)
    return Footprint(
        weights=replicated.weights + sharded.weights + _dequantized_bytes(model, batch, value_bytes),
        moments=replicated.moments + sharded.moments,
        gradients=gradients,
        activations=math.ceil(activations) + batch.contrastive_bytes + generation,
        workspace=GPU_WORKSPACE * batch.on_gpu,
    )
