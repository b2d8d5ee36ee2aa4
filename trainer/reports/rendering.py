"""Templates, and how numbers and users' text are written in them."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import jinja2

MAX_CLASS_ROWS = 100
# Lone surrogates cannot be written as UTF-8, and control characters would be invisible.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text)


def is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)


def format_number(value: Any) -> str:
    """Writes a count in full, and any other number to about four digits."""
    if not is_finite(value):
        return "n/a"
    if isinstance(value, numbers.Integral) or 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0.001 <= abs(value) < 10 or value == 0:
        return f"{value:.4f}"
    return f"{value:.4g}"


def format_round_number(value: float) -> str:
    """Writes a round number as people type it: 3e-5, 0.25, 12,000."""
    if 1000 <= abs(value) < 1e7:
        return f"{value:,.10g}"
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.6g}"
    digits, exponent = f"{value:.4e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def shorten(text: Any, length: int) -> str:
    text = str(text)
    return text if len(text) <= length else text[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"


def flat_scores(scores: Mapping[str, Any] | None) -> dict[str, Any]:
    """Keeps the scores that are single numbers, and drops tables such as the confusion matrix."""
    return {name: value for name, value in (scores or {}).items() if isinstance(value, numbers.Real)}


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("trainer.reports", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(number=format_number, shorten=shorten)


def render(template: str, **values: Any) -> str:
    return printable(_templates.get_template(template).render(values))
