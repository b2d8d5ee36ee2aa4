"""Where a profiled step's time goes."""

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PROFILED_STEPS = 10
_SHOWN = 15


@dataclass(frozen=True)
class Event:
    plane: str
    line: str
    name: str
    nanoseconds: float
    is_xla_op: bool


def top_kernels(events: Iterable[Event], steps: int) -> list[dict[str, Any]]:
    """Milliseconds and launches a step: of all kernels, then of the costliest. XLA's numbering is dropped."""
    events = list(events)
    on_card = [
        each for each in events if each.plane.startswith("/device:") and each.line.startswith("Stream")
    ]
    nanoseconds: collections.Counter[str] = collections.Counter()
    launches: collections.Counter[str] = collections.Counter()
    for event in on_card or [each for each in events if each.is_xla_op]:  # a CPU has no streams
        for name in ("all", re.sub(r"([._]+\d+)+$", "", event.name)[:80]):
            nanoseconds[name] += round(event.nanoseconds)
            launches[name] += 1
    return [
        {"name": name, "milliseconds": total / steps / 1e6, "launches": launches[name] / steps}
        for name, total in nanoseconds.most_common(1 + _SHOWN)
    ]
