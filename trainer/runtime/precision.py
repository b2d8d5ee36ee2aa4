"""Chooses the compute type, from the setting, the devices and what the job's models need."""

import enum
from typing import NamedTuple

from trainer.config import Hardware

LEAST_BFLOAT16_CAPABILITY = 80
_AUTO = {"CPU": "float32", "GPU": "float16", "TPU": "bfloat16"}


class RangeNeed(enum.IntEnum):
    """How badly a model needs a wider range than float16 has. A job takes the maximum over its models."""

    NONE = 0
    STORED_IN_BFLOAT16 = 1
    OVERFLOWS_FLOAT16 = 2


class Precision(NamedTuple):
    name: str
    reason: str | None = None  # For the summary. It is set only if a model's range affected the choice.


def choose_precision(hardware: Hardware, kind: str, capability: int, need: RangeNeed) -> Precision:
    """`capability` is that of the job's oldest GPU: 80 for compute capability 8.0."""
    if hardware.precision != "auto":
        return Precision(hardware.precision)
    if kind != "GPU" or need == RangeNeed.NONE:
        return Precision(_AUTO[kind])
    overflows = need == RangeNeed.OVERFLOWS_FLOAT16
    reason = "a model's activations overflow float16" if overflows else "a checkpoint came in bfloat16"
    if capability >= LEAST_BFLOAT16_CAPABILITY:
        return Precision("bfloat16", reason)
    old_card = "a card is older than the A100 and has no bfloat16"
    if overflows:
        return Precision("float32", f"{reason}, and {old_card}")
    return Precision("float16", f"{reason}, but {old_card}")
