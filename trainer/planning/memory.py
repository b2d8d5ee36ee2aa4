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
_PER_HIDDEN = 15.0  # values that a layer keeps for the backward pass, for each unit of hidden size
_SAVED_BY_NORM_KERNEL = 4.0  # fewer with the fused norm, which keeps no float32 sum or statistics
_PER_CROSS_HIDDEN = 8.0
_PER_INTERMEDIATE = 2.0
_PER_FURTHER_NORM = 3.0  # its input, and a float32 copy
_PER_HEAD_FEATURE = 4.0  # beyond the hidden size: queries, keys, values and the output
_BYTES_A_SCORE = 3.3  # beside one value in the compute type and a byte of dropout's mask
_BYTES_A_LOGIT = 10
_KERNEL_BYTES_A_LOGIT = 4  # the logit and its gradient, in half precision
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
class MicroBatch:
    """One micro-batch, and the choices that bear on its memory."""

    rows: int
    length: int
    target_length: int = 0
    label_share: float = 1.0
    recompute: bool = False
    kernels: tuple[str, ...] = ()
    second_gradients: bool = False  # held while accumulating, or while all-reducing unsharded ones
    sharding: str = "none"
    replicas: int = 1
    compiled: bool = True
    on_gpu: bool = False
    keeps_shapes: bool = False
    contrastive_bytes: int = 0  # for GradCache's embeddings and loss
    generation: GenerationConfig | None = None  # where text is generated


class _Layer(NamedTuple):
    """The bytes that one layer keeps for the backward pass."""

    inputs: float
    values: float
    scores: float
    masks: float


def _estimate_layer(stack: StackSpec, value_bytes: int, batch: MicroBatch, length: int) -> _Layer:
    block = stack.block
    rows = batch.rows
    stream_bytes = 4 if block.pre_norm else value_bytes  # a pre-norm model's residual stream is float32
    per_hidden = _PER_HIDDEN - _SAVED_BY_NORM_KERNEL if NORM in batch.kernels else _PER_HIDDEN
    head_features = block.num_heads * block.head_dim
    normed = (
        2 * block.hidden_size * block.branch_norms
        + (block.num_heads + block.num_kv_heads) * block.head_dim * block.head_norms
    )
    values = length * (
        per_hidden * block.hidden_size + _PER_INTERMEDIATE * block.intermediate_size * (1 + block.gated)
    )
    values += length * (
        _PER_FURTHER_NORM * normed + _PER_HEAD_FEATURE * max(0, head_features - block.hidden_size)
    )
    # Soft-capping keeps a float32 tanh, and disentangled attention adds float32 terms.
    score_bytes = value_bytes + _BYTES_A_SCORE + (4 if block.score_cap or block.distances else 0)
    stores_scores = ATTENTION not in batch.kernels
    scores = length * length if stores_scores or stack.alters_scores else 0
    if block.cross_attention:
        values += (_PER_CROSS_HIDDEN * length + 2 * batch.length) * block.hidden_size
        scores += length * batch.length if stores_scores else 0
    return _Layer(
        inputs=rows * length * block.hidden_size * stream_bytes,
        values=rows * (values * value_bytes + 2 * length * block.hidden_size * (stream_bytes - value_bytes)),
        scores=rows * block.num_heads * scores * score_bytes,
        masks=rows * block.num_heads * scores * bool(block.attention_dropout),
    )


def _logit_bytes(labels: int, batch: MicroBatch) -> int:
    """The bytes of the logits that exist at once, for each token of the vocabulary."""
    if LOSS in batch.kernels:
        return _KERNEL_BYTES_A_LOGIT * min(labels, KERNEL_CHUNK_TOKENS)
    return _BYTES_A_LOGIT * min(labels, CHUNK_TOKENS)


def _activation_bytes(
    model: Transformer, batch: MicroBatch, value_bytes: int, gradients: int, late: int
) -> float:
    """`late` is the part of a sharded step's gradients that comes only after the loss."""
    kept = in_flight = forward_only = loss = 0.0
    lengths = (batch.length, batch.target_length or batch.length)
    for stack, length in zip(model.spec.stacks, lengths, strict=False):
        layer = _estimate_layer(stack, value_bytes, batch, length)
        # Frozen layers and evaluation hold one layer at a time.
        forward_only = max(forward_only, layer.values + layer.scores)
        whole = layer.values + layer.scores + layer.masks
        layers = model.tuning.trained_layers(stack) if gradients else 0
        if layers:
            # Masks do not depend on a layer's input, so the compiler may keep them even so.
            kept += layers * (layer.inputs + layer.masks if batch.recompute else whole)
            in_flight = max(in_flight, _IN_FLIGHT * layer.values + whole * batch.recompute)
    if language := model.spec.heads.get("language"):
        labels = math.ceil(batch.rows * lengths[len(model.spec.stacks) - 1] * batch.label_share)
        logits = _logit_bytes(labels, batch) * language.outputs
        loss = logits + _LOSS_BYTES_A_TABLE_CELL * language.outputs * (
            language.transform or model.hidden_size
        )
    reused = _REUSED * min(kept, gradients)
    return max(forward_only, kept + in_flight - reused, kept + loss - max(reused, late))


def _kv_cache_bytes(model: Transformer, batch: MicroBatch, value_bytes: int) -> int:
    """The KV cache of the prompts and new tokens. A decoding step holds an old and a new copy."""
    if batch.generation is None:
        return 0
    stack = model.spec.stacks[-1]
    new_tokens = min(batch.generation.max_new_tokens, stack.max_length or batch.generation.max_new_tokens)
    per_token = 2 * stack.layers * stack.block.num_kv_heads * stack.block.head_dim * value_bytes
    return 2 * batch.rows * batch.generation.beams * (batch.length + new_tokens) * per_token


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
        if ".blocks." in parameter.path and parameter.dtype.size != value_bytes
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
    activations = _activation_bytes(
        model, batch, value_bytes, min(gradients, one_set), sharded.gradients - accumulated
    )
    if model.teacher:
        # It runs first and keeps only its output, but its logits and their softmax lie beside the student's.
        activations += _activation_bytes(model.teacher, replace(batch, kernels=()), value_bytes, 0, 0)
    kv_cache = _kv_cache_bytes(model, batch, value_bytes)
    return Footprint(
        weights=replicated.weights + sharded.weights,
        moments=replicated.moments + sharded.moments,
        gradients=gradients,
        activations=math.ceil(activations) + batch.contrastive_bytes + kv_cache,
        workspace=GPU_WORKSPACE * batch.on_gpu,
    )
