"""Parses gin's @references and %macros first, and looks them up later."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gin
from gin import config_parser


@dataclass(frozen=True)
class _Reference:
    text: str
    look_up: Callable[[], Any] = field(compare=False)

    def __repr__(self) -> str:
        return self.text


class Unresolved(config_parser.ParserDelegate):
    """Lets gin be parsed without looking any reference up. Only the given macros are expanded."""

    def __init__(self, macros: Mapping[str, str] | None = None) -> None:
        self._macros = macros or {}

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Any:
        look_up = partial(gin.config.ConfigurableReference, scoped_configurable_name, evaluate)
        return _Reference(f"@{scoped_configurable_name}{'()' * evaluate}", look_up)

    def macro(self, macro_name: str) -> Any:
        if macro_name not in self._macros:
            return _Reference(f"%{macro_name}", partial(gin.config.ParserDelegate().macro, macro_name))
        others = {name: text for name, text in self._macros.items() if name != macro_name}
        return parse_value(self._macros[macro_name], others)


def resolve_references(value: Any) -> Any:
    """A parsed value with gin's own references in it. `copy.deepcopy` evaluates those."""
    if isinstance(value, dict):
        return dict(map(resolve_references, value.items()))
    if isinstance(value, list | tuple):
        return type(value)(map(resolve_references, value))
    return value.look_up() if isinstance(value, _Reference) else value


def parse_value(text: str, macros: Mapping[str, str] | None = None) -> Any:
    try:
        return config_parser.ConfigParser(text, Unresolved(macros)).parse_value()
    except Exception:  # gin lets the tokenizer's errors through. Such text may still hold a secret.
        return text
