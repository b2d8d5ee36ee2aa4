"""Chooses which of a checkpoint's projections are held in 4 bits."""

import functools
import re
from dataclasses import replace

from trainer.errors import UserError
from trainer.hub.adapters.lora import Projection, list_projections
from trainer.hub.architecture import HeadRequest
from trainer.hub.files.bitsandbytes import QuantizedTensor, declared_format
from trainer.hub.files.experts import StackedTensor
from trainer.hub.files.tensors import LazyTensor
from trainer.hub.pretrained import Pretrained
from trainer.layers.quantization.format import Format, Quantization, QuantizedMatrix
from trainer.layers.quantization.nf4 import NF4, quantize


def _quantize_stored(tensor: LazyTensor, is_transposed: bool) -> QuantizedMatrix:
    values = tensor()
    return quantize(values.T if is_transposed else values)


def _quantize_on_load(source: Pretrained, projections: list[Projection]) -> Pretrained:
    architecture = source.architecture(HeadRequest("none"))
    tensors = dict(source.tensors)
    for projection in projections:
        if name := source.find(architecture, f"{projection.name}.weight"):
            shape = (projection.outputs, projection.inputs)
            source.check_shape(architecture, name, shape)
            is_transposed = architecture.is_transposed(name)
            read = functools.partial(_quantize_stored, tensors[name], is_transposed)
            quantized = QuantizedTensor.of(shape, NF4, read, is_transposed)
            tensors[name] = replace(quantized, original=tensors[name])
    paths = frozenset(projection.path for projection in projections)
    return replace(source, tensors=tensors, quantization=Quantization(NF4, paths))


def _as_stored(source: Pretrained, projections: list[Projection]) -> Quantization | None:
    architecture = source.architecture(HeadRequest("none"))
    formats: dict[str, Format] = {}
    for projection in projections:
        name = source.find(architecture, f"{projection.name}.weight")
        if name and isinstance(tensor := source.tensors[name], QuantizedTensor):
            formats[projection.path] = tensor.format
    if len(set(formats.values())) > 1:
        raise UserError(f"{source.name} mixes several 4-bit formats or block sizes, which is not supported.")
    return Quantization(next(iter(formats.values())), frozenset(formats)) if formats else None


def _stores_experts_in_4_bits(source: Pretrained) -> bool:
    """transformers 4 quantised the experts. transformers 5 leaves them in half precision."""
    if not source.tensors:  # A plan reads no weights.
        return str(source.stored_config.get("transformers_version")).startswith("4.")
    stacked = [tensor for tensor in source.tensors.values() if isinstance(tensor, StackedTensor)]
    return any(isinstance(piece, QuantizedTensor) for tensor in stacked for piece in tensor.pieces)


def _with_experts(source: Pretrained, experts: list[Projection]) -> Pretrained:
    """Quantises a 4-bit checkpoint's experts. Stacking them decodes any that were stored in 4 bits."""
    stored = source.quantization
    if not (stored and experts):
        return source
    if stored.format != NF4:
        raise UserError(
            f"For its experts to be held in 4 bits, {source.name} must be NF4 with double quantisation. "
            'Use the unquantised checkpoint, with Model.quantization="nf4".'
        )
    paths = stored.paths | {each.path for each in experts}
    return replace(_quantize_on_load(source, experts), quantization=Quantization(NF4, paths))


def _is_skipped(source: Pretrained, projection: Projection) -> bool:
    """Whether the config says that bitsandbytes left this projection in half precision."""
    skipped = source.stored_config["quantization_config"].get("llm_int8_skip_modules") or []
    return any(f".{module}." in f".{projection.name}." for module in skipped)


def with_quantization(source: Pretrained, scheme: str | None) -> Pretrained:
    """Applies Model.quantization. Of a checkpoint that is stored in 4 bits, it changes only the experts.

    Reading one of the result's tensors gives its dequantised values, so that exports and merged adapters
    start from the weights that training saw.
    """
    declared = declared_format(source.stored_config, source.name)
    is_stored = any(isinstance(tensor, QuantizedTensor) for tensor in source.tensors.values())
    if not (scheme or declared or is_stored):
        return source
    architecture = source.architecture(HeadRequest("none"))
    projections = list_projections(architecture)
    if not (scheme or _stores_experts_in_4_bits(source)):
        projections = [each for each in projections if each.experts == 1]
    if is_stored:
        experts = [each for each in projections if each.experts > 1]
        return _with_experts(replace(source, quantization=_as_stored(source, projections)), experts)
    if architecture.never_quantized:
        projections = [each for each in projections if not re.search(architecture.never_quantized, each.name)]
    if declared and not source.tensors:  # A plan reads no weights, and so goes by the config.
        paths = frozenset(each.path for each in projections if not _is_skipped(source, each))
        return replace(source, quantization=Quantization(declared, paths))
    # As in transformers, a config that declares 4 bits beside unquantised tensors has them quantised now.
    return _quantize_on_load(source, projections)
