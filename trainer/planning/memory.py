"""How much of a device's memory a training step needs, by the formula that docs/memory.md states."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer import config
from trainer.kernels import ATTENTION, LOSS, NORM
from trainer.layers.parameters import Parameter
from trainer.layers.vocabulary_loss import CHUNK_TOKENS, KERNEL_CHUNK_TOKENS
from trainer.models.generation.logits import GenerationConfig
from trainer.models.spec import StackSpec
from trainer.models.transformer import Transformer
from trainer.optim.rules import rule_for
from trainer.parallel.flat_params import FlatParameter, flatten_parameters

GIB = 2**30
# On a GPU, XLA gives cuBLAS 32 MiB, and takes about 140 MiB more while it tunes its kernels.
GPU_WORKSPACE = 192 * 2**20

# Upper estimates of what XLA keeps on a GPU. docs/memory.md compares them with the compiler's figures.
_PER_WIDTH = 15.0  # values that a layer keeps for the backward pass, for each unit of width
_SAVED_BY_NORM_KERNEL = 4.0  # of those: it keeps its inputs, and no float32 sum or statistics
_PER_CROSS_WIDTH = 8.0
_PER_INNER = 2.0
_PER_FURTHER_NORM = 3.0  # its input, and a float32 copy
_PER_HEAD_FEATURE = 4.0  # beyond the width: queries, keys, values and their mix
_BYTES_A_SCORE = 3.3  # beside one value in the compute type and a byte of dropout's mask
_BYTES_A_LOGIT = 10
_KERNEL_BYTES_A_LOGIT = 4  # itself and its gradient, in half precision
_LOSS_BYTES_A_TABLE_CELL = 8  # its gradient and one chunk's, or half-precision copies of them
_IN_FLIGHT = 0.5  # of a layer's values, for their gradients
_REUSED = 0.25  # of the gradients, which lie where activations have been freed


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


@dataclass(frozen=True)
class Work:
    """One micro-batch, and the choices that bear on its memory."""

    rows: int
    length: int
    target_length: int = 0
    picked_share: float = 1.0
    recompute: bool = False
    kernels: tuple[str, ...] = ()
    second_gradients: bool = False  # held while accumulating, or while all-reducing unsharded ones
    sharding: str = "none"
    replicas: int = 1
    compiled: bool = True
    on_gpu: bool = False
    keeps_shapes: bool = False
    contrastive_bytes: int = 0  # of a loss that spans the step
    search: GenerationConfig | None = None  # where text is generated


class _Layer(NamedTuple):
    """The bytes that one layer keeps for the backward pass."""

    inputs: float
    values: float
    scores: float
    masks: float


def _layer(stack: StackSpec, value_bytes: int, work: Work, length: int) -> _Layer:
    block = stack.block
    rows = work.rows
    stream_bytes = 4 if block.pre_norm else value_bytes  # a pre-norm model's residual stream is float32
    per_width = _PER_WIDTH - _SAVED_BY_NORM_KERNEL if NORM in work.kernels else _PER_WIDTH
    head_features = block.num_heads * block.head_dim
    normed = (
        2 * block.hidden_size * block.branch_norms
        + (block.num_heads + block.num_kv_heads) * block.head_dim * block.head_norms
    )
    values = length * (
        per_width * block.hidden_size + _PER_INNER * block.intermediate_size * (1 + block.gated)
    )
    values += length * (
        _PER_FURTHER_NORM * normed + _PER_HEAD_FEATURE * max(0, head_features - block.hidden_size)
    )
    # A cap keeps its float32 tanh. Distances have their own float32 terms to add.
    score_bytes = value_bytes + _BYTES_A_SCORE + (4 if block.score_cap or block.distances else 0)
    stores_scores = ATTENTION not in work.kernels
    scores = length * length if stores_scores or stack.alters_scores else 0
    if block.cross_attention:
        values += (_PER_CROSS_WIDTH * length + 2 * work.length) * block.hidden_size
        scores += length * work.length if stores_scores else 0
    return _Layer(
        inputs=rows * length * block.hidden_size * stream_bytes,
        values=rows * (values * value_bytes + 2 * length * block.hidden_size * (stream_bytes - value_bytes)),
        scores=rows * block.num_heads * scores * score_bytes,
        masks=rows * block.num_heads * scores * bool(block.attention_dropout),
    )


def _bytes_a_word(picks: int, work: Work) -> int:
    """Of the logits that exist at once, for each word of the vocabulary."""
    if LOSS in work.kernels:
        return _KERNEL_BYTES_A_LOGIT * min(picks, KERNEL_CHUNK_TOKENS)
    return _BYTES_A_LOGIT * min(picks, CHUNK_TOKENS)


def _activation_bytes(model: Transformer, work: Work, value_bytes: int, gradients: int, unmade: int) -> float:
    """`unmade` is the part of a sharded step's gradients that comes only after the loss."""
    kept = in_flight = forward_only = loss = 0.0
    lengths = (work.length, work.target_length or work.length)
    for stack, length in zip(model.spec.stacks, lengths, strict=False):
        layer = _layer(stack, value_bytes, work, length)
        # Frozen layers and evaluation hold one layer at a time.
        forward_only = max(forward_only, layer.values + layer.scores)
        whole = layer.values + layer.scores + layer.masks
        layers = model.tuning.trained_layers(stack) if gradients else 0
        if layers:
            # Masks do not depend on a layer's input, so the compiler may keep them even so.
            kept += layers * (layer.inputs + layer.masks if work.recompute else whole)
            in_flight = max(in_flight, _IN_FLIGHT * layer.values + whole * work.recompute)
    if language := model.spec.heads.get("language"):
        picks = math.ceil(work.rows * lengths[len(model.spec.stacks) - 1] * work.picked_share)
        logits = _bytes_a_word(picks, work) * language.outputs
        loss = logits + _LOSS_BYTES_A_TABLE_CELL * language.outputs * (
            language.transform or model.hidden_size
        )
    reused = _REUSED * min(kept, gradients)
    return max(forward_only, kept + in_flight - reused, kept + loss - max(reused, unmade))


def _cache_bytes(model: Transformer, work: Work, value_bytes: int) -> int:
    """Generation's keys and values of the prompts and new tokens. A step holds an old and a new copy."""
    if work.search is None:
        return 0
    stack = model.spec.stacks[-1]
    new_tokens = min(work.search.max_new_tokens, stack.max_length or work.search.max_new_tokens)
    a_token = 2 * stack.layers * stack.block.num_kv_heads * stack.block.head_dim * value_bytes
    return 2 * work.rows * work.search.beams * (work.length + new_tokens) * a_token


def _whole_footprint(
    parameters: list[Parameter], optimizer: config.Optimizer | None, work: Work, value_bytes: int
) -> Footprint:
    """Of the weights that every device holds."""
    trained = [parameter for parameter in parameters if parameter.trains and optimizer]
    stored = sum(parameter.size * parameter.dtype.size for parameter in parameters)
    # Matrices are cast to the compute type for the products, and the copies live until the backward pass.
    cast = sum(
        parameter.size * value_bytes
        for parameter in parameters
        if ".blocks." in parameter.path and parameter.dtype.size != value_bytes
    )
    moments = sum(
        4 * math.prod(shape)
        for parameter in trained
        for shape in rule_for(optimizer or config.Optimizer()).moment_shapes(parameter.shape).values()
    )
    gradients = sum(4 * parameter.size for parameter in trained)
    return Footprint(stored + cast, moments, gradients * (1 + work.second_gradients), 0)


def _sharded_footprint(flats: list[FlatParameter], training: bool, work: Work) -> tuple[Footprint, int]:
    """A device's parts with the whole weights and gradients beside them; and how much of that accumulates."""
    trained = [flat for flat in flats if flat.trains and training]
    parts = sum(flat.shard_size * flat.dtype.size for flat in flats)
    trained_parts = sum(4 * flat.shard_size for flat in trained)

    def at_once(among: list[FlatParameter], bytes_of: Callable[[FlatParameter], int]) -> int:
        """Under "full", all that lies outside the blocks and the largest block."""
        by_block: Counter[str | None] = Counter()
        for flat in among:
            by_block[flat.block if work.sharding == "full" else None] += bytes_of(flat)
        return by_block.pop(None, 0) + max(by_block.values(), default=0)

    gathered = at_once(flats, lambda flat: flat.size * flat.gathered_as.size)
    whole_gradients = at_once(trained, lambda flat: 4 * flat.size)
    sums = 0
    if work.sharding == "full":
        sums = trained_parts * work.second_gradients
        fresh = trained_parts + 2 * whole_gradients  # twice, while they are laid end to end
    elif work.compiled or work.second_gradients:
        sums = whole_gradients * work.second_gradients
        fresh = whole_gradients + trained_parts
    else:
        # Op by op, a gathered weight is freed as its gradient is made, and that as soon as it is scattered.
        fresh = whole_gradients - gathered + max((4 * flat.size for flat in trained), default=0)
    return Footprint(parts + gathered, 2 * trained_parts, sums + fresh, 0), sums


def footprint(model: Transformer, optimizer: config.Optimizer | None, work: Work) -> Footprint:
    """With no optimizer, the footprint of evaluating."""
    value_bytes = 4 if model.tuning.precision == "float32" else 2
    flats = flatten_parameters(model.held, work.sharding, work.replicas, work.keeps_shapes)
    whole = [parameter for flat in flats if not flat.is_sharded for parameter in flat.parameters]
    of_whole = _whole_footprint(whole, optimizer, work, value_bytes)
    of_sharded, sums = _sharded_footprint(
        [flat for flat in flats if flat.is_sharded], optimizer is not None, work
    )
    gradients = of_whole.gradients + of_sharded.gradients
    one_set = sum(4 * parameter.size for parameter in model.trained)
    activations = _activation_bytes(
        model, work, value_bytes, min(gradients, one_set), of_sharded.gradients - sums
    )
    if model.teacher:
        # It runs first and keeps only its output, but its logits and their softmax lie beside the student's.
        activations += _activation_bytes(model.teacher, replace(work, kernels=()), value_bytes, 0, 0)
    return Footprint(
        weights=of_whole.weights + of_sharded.weights,
        moments=of_whole.moments + of_sharded.moments,
        gradients=gradients,
        activations=math.ceil(activations) + work.contrastive_bytes + _cache_bytes(model, work, value_bytes),
        workspace=GPU_WORKSPACE * work.on_gpu,
    )


def host_bytes(model: Transformer) -> int:
    """What a host needs to save or resume: the trained weights and two moments of each, whole."""
    return sum(12 * parameter.size for parameter in model.trained)
