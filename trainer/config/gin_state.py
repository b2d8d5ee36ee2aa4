"""Shares gin's one table of bindings with the program that calls us.

gin's public interface can only empty that table, so this file alone reaches into it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import gin

_UNBOUND = object()
_Key = tuple[str, str, str]  # a scope, a configurable's full selector, and a parameter


@dataclass(frozen=True)
class _Applied:
    """The statements of ours that gin holds, what they bound, and what the program had bound before."""

    statements: tuple[str, ...] = ()
    values: dict[_Key, Any] = field(default_factory=dict)
    displaced: dict[_Key, Any] = field(default_factory=dict)


_applied = _Applied()


def _read_table() -> dict[_Key, Any]:
    table = gin.config._CONFIG
    return {(*key, name): value for key, values in table.items() for name, value in values.items()}


def _write_table(bindings: dict[_Key, Any]) -> None:
    gin.config._CONFIG.clear()
    for (scope, selector, name), value in bindings.items():
        gin.config._CONFIG.setdefault((scope, selector), {})[name] = value


@contextlib.contextmanager
def unlocked() -> Iterator[None]:
    """A program may have called `gin.finalize`. `gin.unlock_config` would not lock again after an error."""
    was_locked = gin.config_is_locked()
    gin.config._set_config_is_locked(False)
    try:
        yield
    finally:
        gin.config._set_config_is_locked(was_locked)


@contextlib.contextmanager
def restoring_bindings() -> Iterator[None]:
    """Whatever the block binds is undone at its end."""
    global _applied
    bindings, applied, singletons = _read_table(), _applied, dict(gin.config._SINGLETONS)
    try:
        yield
    finally:
        _write_table(bindings)
        _applied = applied
        gin.config._SINGLETONS.update(singletons)


def withdraw_statements() -> None:
    """Leaves the program's own bindings, those that it has made since ours included."""
    global _applied
    bindings = _read_table()
    for key, value in _applied.values.items():
        if bindings.get(key, _UNBOUND) is value:
            del bindings[key]
            if key in _applied.displaced:
                bindings[key] = _applied.displaced[key]
            if key[1] == "gin.singleton":
                gin.config._SINGLETONS.pop(key[0], None)
    _write_table(bindings)
    _applied = _Applied()


def apply_statements(statements: tuple[str, ...]) -> None:
    """Binds them over the program's own, in the place of those that were applied before."""
    global _applied
    if statements == _applied.statements and _applied.values.keys() <= _read_table().keys():
        return
    withdraw_statements()
    programs = _read_table()
    _write_table({})
    try:
        with unlocked():
            for text in statements:
                gin.parse_config(text)
        _applied = _Applied(statements, _read_table(), programs)
    finally:
        _write_table(programs | _applied.values)


def list_bindings_of(values: Sequence[Any]) -> dict[str, Any]:
    """What gin holds for the configurables that `values` refer to, as far as gin can write it down."""
    selectors = {
        reference.configurable.selector: reference.selector
        for reference in gin.config.iterate_references(list(values))
        if not repr(reference).startswith("%")
    }
    return {
        f"{selectors[selector]}.{name}": value
        for (scope, selector, name), value in _read_table().items()
        if not scope and selector in selectors and gin.config._is_literally_representable(value)
    }
