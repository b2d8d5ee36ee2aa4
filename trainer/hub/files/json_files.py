"""Reads and writes a model's JSON files. They are untrusted, so sizes are limited and types checked."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.value_types import JSON_WORDS, describe_type, has_type
from trainer.errors import UserError

_MAX_DEPTH = 32


@dataclass(frozen=True)
class FileLimit:
    """The number of values is limited too, since a short value can take 100 bytes once it is parsed."""

    bytes: int
    values: int


CONFIG_LIMIT = FileLimit(bytes=32 * 2**20, values=2 * 10**6)


def unreadable_error(path: Path, cause: object) -> UserError:
    return UserError(f"Cannot read {path}: {cause}. Download or copy the model again.")


def read_limited(path: Path, limit: FileLimit) -> bytes:
    try:
        if not path.is_file():  # Reading a pipe or a device would never end.
            raise unreadable_error(path, "there is no such file")
        if path.stat().st_size > limit.bytes:
            raise unreadable_error(path, f"it is larger than {limit.bytes // 2**20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise unreadable_error(path, error) from error
    separators = (b",", b"[", b"{") if path.suffix == ".json" else (b"\n",)
    if sum(map(content.count, separators)) > limit.values:
        raise unreadable_error(path, f"it holds more than {limit.values:,} values")
    return content


def parse_json(path: Path, limit: FileLimit) -> Any:
    try:
        return json.loads(read_limited(path, limit))
    except (ValueError, RecursionError) as error:
        raise unreadable_error(path, error) from error


def read_json(path: Path) -> Any:
    """Deep nesting is refused here, since copying, hashing or writing such a value would fail later."""
    value = parse_json(path, CONFIG_LIMIT)
    level = [value]
    for _ in range(_MAX_DEPTH):
        objects = [child for each in level if isinstance(each, dict) for child in each.values()]
        level = objects + [child for each in level if isinstance(each, list) for child in each]
    if level:
        raise unreadable_error(path, f"it is nested more than {_MAX_DEPTH} levels deep")
    return value


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise unreadable_error(path, "it does not hold a JSON object")
    return value


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def check_types(values: Mapping[str, Any], types: Mapping[str, Any], where: str) -> None:
    """A key may be absent, and one that `types` lacks may hold anything."""
    for key, expected in types.items():
        if key in values and not has_type(values[key], expected):
            wording = describe_type(expected, JSON_WORDS)
            raise UserError(f"{where} has {key}={values[key]!r:.80}, which must be {wording}.")
