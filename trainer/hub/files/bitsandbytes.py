"""Reads the 4-bit matrices that bitsandbytes stores, each of which is spread over several tensors."""

import functools
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pydantic

from trainer.errors import UserError
from trainer.hub.files.tensors import LazyTensor, StoredTensor, Tensors
from trainer.layers.quantization.format import Format, QuantizedMatrix

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")
# For each of our parts, the ending of its tensor's name.
_PLAIN_PARTS = {"nibbles": "", "table": ".quant_map", "absmax": ".absmax"}
_NESTED_PARTS = _PLAIN_PARTS | {
    "absmax": ".nested_absmax",
    "scale_indices": ".absmax",
    "scale_table": ".nested_quant_map",
}
_BYTE_PARTS = ("nibbles", "scale_indices")
_BlockSize = Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]


@dataclass(frozen=True, kw_only=True)
class QuantizedTensor(LazyTensor):
    """Calling it gives the dequantised values, in the layout that an unquantised checkpoint would have."""

    format: Format
    read_quantized: Callable[[], QuantizedMatrix]
    original: LazyTensor | None = None  # the checkpoint's own tensor, if this one is quantised as it loads

    @classmethod
    def of(
        cls, shape: tuple[int, ...], format: Format, read: Callable[[], QuantizedMatrix], is_transposed: bool
    ) -> "QuantizedTensor":
        """`shape` is [outputs, inputs]: bitsandbytes quantises even GPT-2's transposed matrices that way."""

        def dequantize() -> np.ndarray:
            values = read().dequantize()
            return values.T if is_transposed else values

        return cls(shape[::-1] if is_transposed else shape, dequantize, format=format, read_quantized=read)


class _QuantState(pydantic.BaseModel):
    quant_type: Literal["nf4", "fp4"]
    blocksize: _BlockSize
    shape: tuple[pydantic.PositiveInt, pydantic.PositiveInt]
    nested_blocksize: _BlockSize | None = None
    nested_offset: pydantic.FiniteFloat = 0.0

    @property
    def format(self) -> Format:
        return Format(self.quant_type, self.blocksize, self.nested_blocksize)


def declared_format(config: dict[str, Any], where: str) -> Format | None:
    """The format that a config.json declares, if any. Every other kind of quantisation is refused."""
    settings = config.get("quantization_config")
    if settings is None:
        return None
    # Early checkpoints of bitsandbytes name no method.
    has_flags = "load_in_4bit" in settings or "load_in_8bit" in settings
    method = settings.get("quant_method", "bitsandbytes" if has_flags else "an unnamed method")
    if method == "bitsandbytes" and settings.get("load_in_4bit"):
        group_size = 256 if settings.get("bnb_4bit_use_double_quant") else None
        return Format(str(settings.get("bnb_4bit_quant_type", "fp4")), group_size=group_size)
    scheme = "bitsandbytes in 8 bits (LLM.int8)" if method == "bitsandbytes" else method
    raise UserError(
        f"{where} is quantised with {scheme}, by its quantization_config. Only bitsandbytes' NF4 and FP4 can "
        'be read. Use the unquantised checkpoint, with Model.quantization="nf4" to hold it in 4 bits.'
    )


def _read_matrix(state: _QuantState, tensors: dict[str, StoredTensor], where: str) -> QuantizedMatrix:
    size = math.prod(state.shape)
    blocks = math.ceil(size / state.blocksize)
    lengths = state.format.lengths(size)._replace(nibbles=math.ceil(size / 2), scale_indices=blocks)
    parts = {"scale_offset": np.array(state.nested_offset, np.float32)} if state.nested_blocksize else {}
    for part, tensor in tensors.items():
        values = tensor.read_bytes() if part in _BYTE_PARTS else tensor()
        length = getattr(lengths, part)
        # Nibbles that are stored as a wider type are padded to a whole value of that type.
        padding = values.size - length
        if not 0 <= padding < (8 if part == "nibbles" else 1):
            raise UserError(f"{where} is damaged: it has {values.size:,} {part} instead of {length:,}.")
        parts[part] = values.reshape(-1)[:length]
    return QuantizedMatrix.from_parts(state.format, state.shape, parts)


def _read_state(tensor: StoredTensor, where: str) -> _QuantState:
    try:
        return _QuantState.model_validate(json.loads(tensor.read_bytes().tobytes()))
    except ValueError as error:
        raise UserError(f"{where} has a quant_state that is not valid: {error}") from error


def join_quantized(tensors: Tensors, is_transposed: Callable[[str], bool], checkpoint: str) -> Tensors:
    """Replaces each 4-bit matrix's tensors with one QuantizedTensor. Other tensors stay as they are."""
    joined = dict(tensors)
    stored = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, StoredTensor)}
    for found in filter(None, map(_STATE.fullmatch, stored)):
        name = found[1]
        where = f"In {checkpoint}, {name}"
        state = _read_state(stored[found[0]], where)
        endings = _NESTED_PARTS if state.nested_blocksize else _PLAIN_PARTS
        names = {part: name + ending for part, ending in endings.items()}
        if missing := [each for each in names.values() if each not in stored]:
            raise UserError(f"{checkpoint} is stored in 4 bits, but lacks {missing[0]}.")
        for each in (found[0], *names.values()):
            del joined[each]
        parts = {part: stored[each] for part, each in names.items()}
        read = functools.partial(_read_matrix, state, parts, where)
        joined[name] = QuantizedTensor.of(state.shape, state.format, read, is_transposed(name))
    return joined
