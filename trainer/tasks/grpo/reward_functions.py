"""The reward functions that ship with the trainer. Each has TRL's signature."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import regex
from more_itertools import last

from trainer.data.readers.cells import as_text, short_repr
from trainer.errors import UserError
from trainer.tasks.grpo.settings import GRPOSettings

RewardFunction = Callable[..., Any]
SHIPPED = ("exact_match", "final_number", "pattern", "length")

_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_NUMBER = re.compile(
    r"""
    (?P<minus> (?<![\w)]) [-−] \\?[$€£¥]? )?  # A hyphen in "COVID-19" or "3-4" is no sign.
    (?: (?<![/\d]) (?P<fraction> \d+ / 0*[1-9]\d* ) (?![/\d] | \.\d)  # A date is no fraction.
      | (?P<decimal> (?: (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)? | (?<![\w.]) \.\d+ )
                     (?: [eE][-+]?\d{1,3} (?!\w) )? ) )
    """,
    re.VERBOSE | re.ASCII,
)


def completion_text(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def find_final_number(text: str) -> Fraction | None:
    plain = _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
    match = last(_NUMBER.finditer(plain), None)
    if match is None:
        return None
    # Decimal reads any number of digits, where int stops at 4,300.
    numerator, _, denominator = (match["fraction"] or match["decimal"]).replace(",", "").partition("/")
    value = Fraction(Decimal(numerator)) / Fraction(Decimal(denominator or 1))
    return -value if match["minus"] else value


def _write_answer(cell: Any) -> str:
    """A table may store 4 as 4.0, and Python would write a small number with an exponent."""
    if not isinstance(cell, float):
        return as_text(cell).strip()
    return "" if math.isnan(cell) else format(Decimal(repr(cell)).normalize(), "f")


def _accepted_answers(cell: Any) -> list[str]:
    """A cell may list several answers, and an empty one has none."""
    cells = cell if isinstance(cell, list) else [cell]
    return [text for text in map(_write_answer, cells) if text]


class ShippedRewards:
    """Its public methods are the reward functions that `SHIPPED` names."""

    def __init__(self, options: GRPOSettings, max_new_tokens: int) -> None:
        self._options = options
        self._max_new_tokens = max_new_tokens
        self._used = [each for each in options.rewards or () if each in SHIPPED]
        if "pattern" in self._used and not options.pattern:
            raise UserError('The reward "pattern" needs a regular expression. Set GRPO.pattern.')
        try:
            self._pattern = regex.compile(options.pattern or "", regex.DOTALL)
        except regex.error as error:
            raise UserError(f"GRPO.pattern is no regular expression: {error}.") from error

    def check_row(self, columns: dict[str, Any], where: str) -> None:
        """Refuses a row that these functions could not score, before any training."""
        name = self._options.answer_column
        if not {"exact_match", "final_number"} & set(self._used):
            return
        if name not in columns:
            raise UserError(
                f'{where} has no column "{name}" for the reward to compare with. Set GRPO.answer_column to '
                f"one of: {', '.join(columns) or 'its columns, once it has one with the answers'}."
            )
        answers = _accepted_answers(columns[name])
        if not answers and set(self._options.rewards or ()) <= {"exact_match", "final_number"}:
            raise UserError(f'{where}: "{name}" is empty, so no reward could score this prompt. Fill it in.')
        if "final_number" in self._used and any(find_final_number(each) is None for each in answers):
            raise UserError(f'{where}: "{name}" is {short_repr(columns[name])}, which holds no number.')

    def _compare(
        self, completions: list[Any], columns: dict[str, Any], key: Callable[[str], Any]
    ) -> list[Any]:
        answers = map(_accepted_answers, columns[self._options.answer_column])
        return [
            float(key(completion_text(completion)) in map(key, accepted)) if accepted else None
            for completion, accepted in zip(completions, answers, strict=True)
        ]

    def exact_match(self, completions: list[Any], **columns: Any) -> list[float | None]:
        return self._compare(completions, columns, str.strip)

    def final_number(self, completions: list[Any], **columns: Any) -> list[float | None]:
        return self._compare(completions, columns, find_final_number)

    def pattern(self, completions: list[Any], **_: Any) -> list[float]:
        return [float(bool(self._pattern.search(completion_text(each)))) for each in completions]

    def length(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [-abs(len(ids) - self._options.target_length) / self._max_new_tokens for ids in completion_ids]
