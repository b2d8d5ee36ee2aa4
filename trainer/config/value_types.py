"""Checks a value against a type annotation, and words that annotation for an error message."""

import functools
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

GIN_WORDS: dict[Any, str] = {
    Callable: "an @reference",
    object: "an @reference",
    str: "a quoted string",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "a dict",
    types.NoneType: "None",
}
JSON_WORDS = GIN_WORDS | {str: "a string", bool: "true or false", dict: "an object", types.NoneType: "null"}


@functools.cache
def whole_number(lowest: int, highest: int) -> Any:
    description = f"a whole number from {lowest:,} to {highest:,}"
    return Annotated[int, Field(description=description, ge=lowest, le=highest)]


@functools.cache
def number(lowest: float, below: float) -> Any:
    description = f"a number from {lowest:g} to below {below:g}"
    return Annotated[float, Field(description=description, ge=lowest, lt=below)]


@functools.cache
def _validator_for(kind: Any) -> TypeAdapter:
    return TypeAdapter(kind, config=ConfigDict(strict=True))


def has_type(value: Any, kind: Any) -> bool:
    try:
        _validator_for(kind).validate_python(value)
    except ValidationError:
        return False
    return True


def describe_type(kind: Any, words: Mapping[Any, str]) -> str:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(describe_type(each, words) for each in arguments)
    if origin is Annotated:
        return arguments[1].description
    if origin is Literal:
        return "one of " + ", ".join(f'"{option}"' for option in arguments)
    if origin in (list, dict):
        return f"{words[origin]} (each entry {describe_type(arguments[-1], words)})"
    return words[origin or kind]
