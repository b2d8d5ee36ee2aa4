"""How much of a device's memory a micro-batch's activations need, by the formula in docs/memory.md."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer.kernels import ATTENTION, LOSS, NORM
from trainer.kernels.attention.call import LARGEST_DEPTH
from trainer.layers.attention.blockwise import BLOCK_QUERIES, LONGEST_SHORT_ROW, is_long
from trainer.layers.delta_net.rule import CHUNK_LENGTH
from trainer.layers.spec import BlockSpec, DeltaNetSpec
from trainer.layers.vocabulary_loss import CHUNK_TOKENS, KERNEL_CHUNK_TOKENS
from trainer.models.generation.logits import GenerationConfig
from trainer.models.heads import Head
from trainer.models.spec import StackSpec
from trainer.models.transformer import Transformer

# Upper estimates of what XLA keeps on a GPU. docs/memory.md compares them with the compiler's figures.
_PER_HIDDEN = 15.0  # values that a layer keeps for the backward pass, for each unit of hidden size
_SAVED_BY_NORM_KERNEL = 4.0  # fewer with the fused norm, which keeps no float32 sum or statistics
_PER_CROSS_HIDDEN = 8.0
_PER_INTERMEDIATE = 2.0
_PER_ROUTED_HIDDEN = 3.0  # an expert's input, and its output in float32
_PER_FURTHER_NORM = 3.0  # its input, and a float32 copy
_PER_HEAD_FEATURE = 4.0  # beyond the hidden size: queries, keys, values and the output
_BYTES_A_SCORE = 3.3  # beside one value in the compute type and a byte of dropout's mask
_PER_BLOCK_SCORE = 2.0  # a block of queries holds its scores and their gradients together
_BYTES_A_LOGIT = 10
_KERNEL_BYTES_A_LOGIT = 4  # the logit and its gradient, in half precision
_LOSS_BYTES_A_TABLE_CELL = 8  # its gradient and one chunk's, or two float32 steps towards its centred copy
_LOSS_BYTES_A_FEATURE = 10  # a hidden state before and after the last norm, and its float32 gradient
_BYTES_A_GENERATED_LOGIT = 24  # the logit, its penalties, and what sampling sorts and sums
_SPARE_CACHE_TOKENS = 32  # the cache's size is rounded up, and the latest tokens lie beside it
_PER_DELTA_FEATURE = 6.0  # for each feature of a DeltaNet head's keys and values
_PER_DELTA_PAIR = 6.0  # for each pair of tokens in one of its chunks
_PER_CHANNEL = 4.0  # of its convolution
_BYTES_A_LAYER_INPUT = 16  # a per-layer embedding, its two float32 parts, and its gradient
_IN_FLIGHT = 0.5  # of a layer's values, for their gradients
_REUSED = 0.25  # of the gradients, which lie where activations have been freed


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
    one_shape: bool = False  # otherwise a step of short examples has shorter rows
    contrastive_bytes: int = 0  # for GradCache's embeddings and loss
    generation: GenerationConfig | None = None  # where text is generated
    prefill_rows: int = 0  # under continuous batching, the rows that are read at once


class _Layer(NamedTuple):
    """The bytes that one layer keeps for the backward pass."""

    inputs: float
    values: float
    scores: float
    masks: float
    block_scores: float  # These are not kept: in a long row, they exist for one block of queries at a time.


def _delta_net_bytes(net: DeltaNetSpec, length: int) -> float:
    """What a row keeps beside a block's usual values. It is all float32, and in whole chunks."""
    features = _PER_DELTA_FEATURE * (net.key_dim + net.value_dim) + _PER_DELTA_PAIR * CHUNK_LENGTH
    states = 2 * net.key_dim * net.value_dim / CHUNK_LENGTH
    per_token = net.value_heads * (features + states) + _PER_CHANNEL * net.channels
    return 4 * per_token * CHUNK_LENGTH * math.ceil(length / CHUNK_LENGTH)


def _count_feed_forward_values(block: BlockSpec, batch: MicroBatch) -> float:
    """For each token. Under XLA, the padding of the experts' groups may double theirs."""
    if not (experts := block.experts):
        return _PER_INTERMEDIATE * block.intermediate_size * (1 + block.gated)
    per_choice = 2 * _PER_INTERMEDIATE * experts.size + _PER_ROUTED_HIDDEN * block.hidden_size
    shared = 2 * _PER_INTERMEDIATE * experts.shared_size + 4 * experts.count
    return experts.per_token * per_choice * (2 if batch.compiled else 1) + shared


def expert_copy_bytes(model: Transformer, batch: MicroBatch, value_bytes: int, is_training: bool) -> int:
    """What one product with the experts needs: under XLA each tile's weights, and then their gradients."""
    if not (experts := model.spec.body.experts):
        return 0
    size = 2 * experts.count * experts.size * model.hidden_size
    trains = is_training and not model.tuning.lora
    return size * value_bytes * ((2 + 3 * trains) if batch.compiled else trains)


def _estimate_layer(
    stack: StackSpec, block: BlockSpec, value_bytes: int, batch: MicroBatch, length: int
) -> _Layer:
    rows = batch.rows
    stream_bytes = 4 if block.pre_norm else value_bytes  # a pre-norm model's residual stream is float32
    per_hidden = _PER_HIDDEN - _SAVED_BY_NORM_KERNEL if NORM in batch.kernels else _PER_HIDDEN
    head_features = block.num_heads * block.head_dim
    normed = (
        block.hidden_size * (2 * block.branch_norms + 2 * bool(block.layer_input_size) + block.scales_output)
        + (block.num_heads + block.num_kv_heads) * block.head_dim * block.head_norms
    )
    values = length * (per_hidden * block.hidden_size + _count_feed_forward_values(block, batch))
    values += length * (
        _PER_FURTHER_NORM * normed + _PER_HEAD_FEATURE * max(0, head_features - block.hidden_size)
    )
    # Soft-capping keeps a float32 tanh, and disentangled attention adds float32 terms.
    score_bytes = value_bytes + _BYTES_A_SCORE + (4 if block.score_cap or block.distances else 0)
    values += length * _PER_HEAD_FEATURE * (block.layer_input_size + head_features * block.gated_attention)
    has_kernel = ATTENTION in batch.kernels and block.head_dim <= LARGEST_DEPTH
    plain_keys = [] if has_kernel and not stack.alters_scores else [length]  # for each plain attention
    if block.delta_net:
        values += _delta_net_bytes(block.delta_net, length) / value_bytes
        plain_keys = []
    if block.cross_attention:
        values += (_PER_CROSS_HIDDEN * length + 2 * batch.length) * block.hidden_size
        plain_keys += [] if has_kernel else [batch.length]
    scores = sum(length * keys for keys in plain_keys if not is_long(max(length, keys)))
    keys_in_blocks = max((keys for keys in plain_keys if is_long(max(length, keys))), default=0)
    # Disentangled attention also scores every key against every relative position.
    queries = min(length, BLOCK_QUERIES) + (2 * block.distances.span if block.distances else 0)
    mask_bytes = bool(block.attention_dropout)
    block_score_bytes = _PER_BLOCK_SCORE * score_bytes + mask_bytes
    return _Layer(
        inputs=rows * length * block.hidden_size * stream_bytes,
        values=rows * (values * value_bytes + 2 * length * block.hidden_size * (stream_bytes - value_bytes)),
        scores=rows * block.num_heads * scores * score_bytes,
        masks=rows * block.num_heads * scores * mask_bytes,
        block_scores=rows * block.num_heads * queries * keys_in_blocks * block_score_bytes,
    )


def _logit_bytes(labels: int, batch: MicroBatch) -> int:
    """The bytes of the logits that exist at once, for each token of the vocabulary."""
    if LOSS in batch.kernels:
        return _KERNEL_BYTES_A_LOGIT * min(labels, KERNEL_CHUNK_TOKENS)
    return _BYTES_A_LOGIT * min(labels, CHUNK_TOKENS)


def _table_bytes(head: Head, batch: MicroBatch, value_bytes: int, is_training: bool) -> int:
    """What the loss needs beside the vocabulary's table. XLA fuses the float32 steps of centring it."""
    table = head.table
    is_centred = value_bytes < 4
    if (is_training and table.weight.trains) or (is_centred and not batch.compiled):
        return _LOSS_BYTES_A_TABLE_CELL * table.weight.size
    return value_bytes * table.weight.size if is_centred or table.rows else 0


def activation_bytes(
    model: Transformer, batch: MicroBatch, value_bytes: int, gradients: int, late: int
) -> float:
    """`late` is the part of a sharded step's gradients that comes only after the loss.

    Short rows store their scores, so the longest of them may need more than a long row does.
    """

    def possible(length: int) -> set[int]:
        return {length} if batch.one_shape else {length, min(length, LONGEST_SHORT_ROW)}

    shapes = itertools.product(possible(batch.length), possible(batch.target_length))
    batch = replace(batch, rows=batch.prefill_rows or batch.rows)
    batches = (replace(batch, length=length, target_length=target) for length, target in shapes)
    return max(_bytes_of_shape(model, each, value_bytes, gradients, late) for each in batches)


def _bytes_of_shape(
    model: Transformer, batch: MicroBatch, value_bytes: int, gradients: int, late: int
) -> float:
    kept = in_flight = forward_only = loss = throughout = 0.0
    lengths = (batch.length, batch.target_length or batch.length)
    for stack, length in zip(model.spec.stacks, lengths, strict=False):
        frozen = stack.layers - (model.tuning.trained_layers(stack) if gradients else 0)
        kinds = Counter((block, index >= frozen) for index, block in enumerate(stack.blocks))
        for (block, trains), count in kinds.items():
            layer = _estimate_layer(stack, block, value_bytes, batch, length)
            # Frozen layers and evaluation hold one layer at a time.
            forward_only = max(forward_only, layer.values + layer.scores + layer.block_scores)
            whole = layer.values + layer.scores + layer.masks
            if trains:
                # Masks do not depend on a layer's input, so the compiler may keep them even so.
                kept += count * (layer.inputs + layer.masks if batch.recompute else whole)
                working = _IN_FLIGHT * layer.values + layer.block_scores
                in_flight = max(in_flight, working + whole * batch.recompute)
        layer_inputs = batch.rows * length * stack.per_layer_embeddings * stack.block.layer_input_size
        throughout += _BYTES_A_LAYER_INPUT * layer_inputs
    if language := model.heads.get("language"):
        labels = math.ceil(batch.rows * lengths[len(model.spec.stacks) - 1] * batch.label_share)
        loss = _logit_bytes(labels, batch) * language.spec.outputs
        loss += _LOSS_BYTES_A_FEATURE * labels * model.hidden_size
        loss += _table_bytes(language, batch, value_bytes, bool(gradients))
    reused = _REUSED * min(kept, gradients)
    return throughout + max(forward_only, kept + in_flight - reused, kept + loss - max(reused, late))


def generation_bytes(model: Transformer, batch: MicroBatch, value_bytes: int) -> int:
    """The KV cache and the logits. Resizing, refilling or reordering the cache may copy it."""
    if batch.generation is None:
        return 0
    stack = model.spec.stacks[-1]
    has_encoder = len(model.spec.stacks) > 1
    longest = (1 if has_encoder else batch.length) + batch.generation.max_new_tokens
    longest = min(longest, stack.max_length or longest)
    cache = prefill = 0
    for layer in stack.cached_layers:
        block = stack.block_of(layer)
        if net := block.delta_net:
            state = 4 * (net.key_dim * net.value_features + net.filter_size * net.channels)
            cache += state
            prefill += state
            continue
        token_bytes = 2 * block.num_kv_heads * block.head_dim * value_bytes
        window = min(stack.layer_type_of(layer).max_distance or longest, longest)
        cache += token_bytes * (window + _SPARE_CACHE_TOKENS + has_encoder * batch.length)
        prefill += token_bytes * batch.length
    per_sequence = 2 * cache + _BYTES_A_GENERATED_LOGIT * stack.vocabulary
    return batch.rows * batch.generation.beams * per_sequence + (batch.prefill_rows or batch.rows) * prefill
