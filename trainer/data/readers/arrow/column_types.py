"""What the types of Arrow and of the datasets library mean, beyond the values that they store."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from trainer.data import limits

Converter = Callable[[Any], Any]


def class_names_in(schema: Any) -> dict[str, list[str]]:
    """By column. The datasets library stores the names behind a ClassLabel's integers with the schema."""
    features = {}
    with contextlib.suppress(LookupError, ValueError, TypeError, RecursionError):
        features = dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    found = {}
    for column, feature in features.items():
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature["names"] and isinstance(feature["names"], list):
                found[column] = [str(name) for name in feature["names"]]
    return found


def _convert(converter: Converter | None, value: Any) -> Any:
    return value if converter is None or value is None else converter(value)


def _build_converter(kind: Any, of_json: Converter, where: str, depth: int) -> Converter | None:
    """None for a type whose Python values already are what they mean."""
    import pyarrow

    if depth > limits.JSON_DEPTH:
        raise limits.too_deep(where)
    if getattr(kind, "extension_name", None) == "arrow.json":
        return of_json
    if pyarrow.types.is_map(kind):  # Its Python value is a list of pairs.
        of_item = _build_converter(kind.item_type, of_json, where, depth + 1)
        return lambda pairs: {key: _convert(of_item, item) for key, item in dict(pairs).items()}
    if pyarrow.types.is_struct(kind):
        fields = {field.name: _build_converter(field.type, of_json, where, depth + 1) for field in kind}
        if any(fields.values()):
            return lambda record: {key: _convert(fields.get(key), item) for key, item in record.items()}
    elif pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        of_entry = _build_converter(kind.value_type, of_json, where, depth + 1)
        if of_entry:
            return lambda entries: [_convert(of_entry, entry) for entry in entries]
    return None


def row_converter(schema: Any, of_json: Converter, where: str) -> Callable[[Any], Any]:
    """A function of a row's cells, which passes each value of the type Json, at any depth, to `of_json`."""
    converters = [_build_converter(kind, of_json, where, 1) for kind in schema.types]
    if not any(converters):
        return lambda cells: cells
    return lambda cells: tuple(map(_convert, converters, cells))
