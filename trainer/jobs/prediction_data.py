"""Encodes rows that are predicted once, where a token cache would cost more than the model's pass."""

import logging
from typing import Any

from trainer.data.cache import TokenCache
from trainer.data.dataset import Dataset
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.tasks.base import Task
from trainer.tasks.encoding import check_vocabulary, encode_records
from trainer.tasks.parts import WholeFile

logger = logging.getLogger("trainer")


def dataset_to_predict(task: Task, path: str, records: list[Any] | None = None) -> Dataset:
    """Encodes a file, or these records of it, in memory and with no token cache."""
    split = Split("predict", path, schema=task.schema)
    if records is None and isinstance(task, WholeFile):
        chunks = list(task.encode_file(split))
        has_records = all("examples/record" in chunk.fields for chunk in chunks)
        records = list(task.read(split)) if has_records else None
    else:
        records = list(task.read(split)) if records is None else records
        chunks = list(encode_records(task, split, records))
    for chunk in chunks:
        check_vocabulary(task, chunk, split)
    for notice in split.notices:
        logger.warning("%s", notice)
    examples = TokenCache.in_memory(chunks)
    if not len(examples):
        raise UserError(f"{path} holds no examples.")
    return Dataset(split, examples, "", split, None if records is None else list(enumerate(records)))
