"""How much of a host's memory it takes to save, resume and export, by the formula in docs/sharding.md."""

import math

from trainer.models.transformer import Transformer
from trainer.optim.rules import rule_for
from trainer.parallel.flat_params import flatten_parameters
from trainer.planning.memory import GIB
from trainer.planning.planner import Planner

# For the few buffers and files that are on their way, none of which grows with the model.
_RESERVE = 2 * GIB


def _state_bytes(planner: Planner, sharding: str) -> int:
    """The trained weights and moments that the chief's devices hold, with each counted once."""
    rule = rule_for(planner.config.optimizer)
    target = planner.target
    values = 0
    for flat in flatten_parameters(planner.model.trained, sharding, target.replicas, planner.keeps_shapes):
        moments = rule.moment_shapes(flat.shard_shape).values()
        in_shard = flat.shard_size + sum(map(math.prod, moments))
        values += in_shard * min(flat.shards, target.devices_per_host)
    return 4 * values


def _largest_tensor_bytes(model: Transformer) -> int:
    """Every weight is loaded and exported in float32, however the devices hold it."""
    own = 4 * max(parameter.size for parameter in model.parameters.values())
    return max(own, _largest_tensor_bytes(model.teacher)) if model.teacher else own


def host_bytes(planner: Planner, sharding: str) -> int:
    """The most that any host needs, beyond the process itself and the memory of its devices."""
    largest = _largest_tensor_bytes(planner.model)
    # The chief may hold one of another worker's tensors beside its own snapshot.
    saving = _state_bytes(planner, sharding) + largest
    # A tensor that is loaded or exported exists twice while it is converted, cut into shards or merged.
    loading_or_exporting = 2 * largest
    return max(saving, loading_or_exporting) + _RESERVE
