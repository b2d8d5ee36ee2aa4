"""How much of a device's memory a training step needs, by the formula that docs/memory.md states."""

import math
from dataclasses import dataclass

from trainer import config
from trainer.layers.vocabulary_loss import CHUNK_TOKENS
from trainer.models.spec import StackSpec
from trainer.models.transformer import Transformer
from trainer.optim.rules import rule_for

GIB = 2**30

# Values that a layer keeps for the backward pass, in units of one activation. Fitted to XLA on a GPU.
_PER_WIDTH = 13.5
_PER_CROSS_WIDTH = 8.0
_PER_INNER = 2.0
_BYTES_A_SCORE = 5  # beside one activation: the float32 weight, and dropout's mask
_LAYERS_IN_FLIGHT = 2.9  # while one layer is recomputed and differentiated
_BYTES_A_LOGIT = 10


@dataclass(frozen=True)
class Footprint:
    """Bytes on one device."""

    weights: int
    moments: int
    gradients: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.moments + self.gradients + self.activations


@dataclass(frozen=True)
class Work:
    """One micro-batch, and the choices that bear on its memory."""

    rows: int
    length: int
    target_length: int = 0
    picked_share: float = 1.0
    recompute: bool = False
    second_gradients: bool = False  # held while accumulating or all-reducing


def _layer_bytes(stack: StackSpec, value_bytes: int, rows: int, length: int, source_length: int) -> float:
    block = stack.block
    # A pre-norm model's residual stream is float32.
    widths = _PER_WIDTH + (2 * (4 / value_bytes - 1) if block.pre_norm else 0)
    values = length * (widths * block.width + _PER_INNER * block.inner * (1 + block.gated))
    scores = length * length
    if block.cross_attention:
        values += (_PER_CROSS_WIDTH * length + 2 * source_length) * block.width
        scores += length * source_length
    return rows * (values * value_bytes + block.heads * scores * (value_bytes + _BYTES_A_SCORE))


def _activation_bytes(model: Transformer, work: Work, value_bytes: int, training: bool) -> float:
    kept, in_flight = 0.0, 0.0
    lengths = (work.length, work.target_length or work.length)
    for stack, length in zip(model.spec.stacks, lengths, strict=False):
        layer = _layer_bytes(stack, value_bytes, work.rows, length, work.length)
        top = model.tuning.trainable_layers
        layers = 0 if not training else stack.layers if top is None else min(top, stack.layers)
        if work.recompute and layers:
            boundary = work.rows * length * stack.block.width * (4 if stack.block.pre_norm else value_bytes)
            kept, in_flight = kept + layers * boundary, max(in_flight, _LAYERS_IN_FLIGHT * layer)
        else:
            kept, in_flight = kept + layers * layer, max(in_flight, layer if not layers else 0)
    if language := model.spec.heads.get("language"):
        picks = math.ceil(work.rows * lengths[len(model.spec.stacks) - 1] * work.picked_share)
        kept += _BYTES_A_LOGIT * min(picks, CHUNK_TOKENS) * language.outputs
        kept += (4 + 2 * value_bytes) * language.outputs * (language.transform or model.width)
    return kept + in_flight


def footprint(model: Transformer, optimizer: config.Optimizer | None, work: Work) -> Footprint:
    """With no optimizer, the footprint of evaluating."""
    value_bytes = 4 if model.tuning.precision == "float32" else 2
    parameters, trained = model.parameters.values(), model.trained if optimizer else []
    stored = sum(parameter.size * parameter.variable.dtype.size for parameter in parameters)
    # Matrices are cast to the compute type for the products, and the copies live until the backward pass.
    cast = sum(
        parameter.size * value_bytes
        for parameter in parameters
        if ".blocks." in parameter.path and parameter.variable.dtype.size != value_bytes
    )
    moments = sum(
        4 * math.prod(shape)
        for parameter in trained
        for shape in rule_for(optimizer or config.Optimizer()).moment_shapes(parameter.shape).values()
    )
    return Footprint(
        weights=stored + cast,
        moments=moments,
        gradients=sum(4 * parameter.size for parameter in trained) * (1 + work.second_gradients),
        activations=math.ceil(_activation_bytes(model, work, value_bytes, optimizer is not None)),
    )
