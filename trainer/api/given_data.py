"""The `data=` of `trainer.run`: rows in memory take the place of the files that the config names."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

from trainer.config import Config
from trainer.data.readers import in_memory
from trainer.errors import UserError, suggestion

ROLES = ("train", "eval", "predict")


@contextlib.contextmanager
def with_data(config: Config, data: Mapping[str, Any]) -> Iterator[Config]:
    mixture = config.data.mixture or {}
    keys = [*ROLES, *mixture]
    if not isinstance(data, Mapping):
        raise UserError('data must be a dict, as in data={"train": records}.')
    paths = {}
    tables = {}
    for key, held in data.items():
        if key not in keys:
            raise UserError(f"data has the key {key!r}, which is not known. {suggestion(str(key), keys)}")
        if isinstance(held, str | os.PathLike):
            paths[key] = os.fspath(held)
        elif held is not None:
            paths[key] = f'data["{key}"]'
            tables[paths[key]] = in_memory.rows_of(held, paths[key], config.data.text_column)
    changes: dict[str, Any] = {role: paths[role] for role in ROLES if role in paths}
    changes |= {f"{role}_target": None for role in ("train", "eval") if paths.get(role) in tables}
    if "train" in paths:
        changes["mixture"] = None
    elif mixture:
        changes["mixture"] = {paths.get(source, source): weight for source, weight in mixture.items()}
    with in_memory.as_files(tables):
        yield dataclasses.replace(config, data=dataclasses.replace(config.data, **changes))
