"""Next-token prediction: on blocks of text, on a target after its prompt, or on an assistant's replies."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks import chat, rows
from trainer.tasks.base import Split, in_chunks
from trainer.tasks.language import BLOCK_TOKENS_A_CHUNK, GeneratingTask, blocks


class CausalLM(GeneratingTask):
    name = "causal_lm"
    usual_length = 1024

    def settings(self) -> dict[str, Any]:
        return {"prompt_room": self._prompt_room} if self.config.data.predict else {}

    @property
    def _prompt_room(self) -> int:
        limit = self.encoder.spec.body.max_length or 2**30
        return min(self.encoder.max_length, max(limit - self.search.max_new_tokens, limit // 2))

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        """A conversation is a row with no text, whose target is its messages."""
        data = self.config.data
        if split.target_path:
            return rows.aligned(split, split.target_path, data)
        if readers.holds_records(split.path, data):
            table = readers.open_table(split.path, data)
            column = "messages" if data.text_column is None else data.text_column
            if column in table.columns or data.text_column is not None:
                index = readers.find_column(table, column, "Data.text_column")
                if isinstance(table.sample()[0].values[index], list):
                    return (
                        rows.TextRow("", chat.checked_messages(row.values[index], row.where), row.where)
                        for row in rows.rows_of(table, split, "chat messages")
                    )
            named = split.labelled and data.target_column is not None
            return rows.table_texts(table, split, data, target="required" if named else "optional")
        return rows.texts(split, data)

    def chunks(self, split: Split) -> Iterator[Examples]:
        records = self.read(split)
        first = next(records, None)
        if first is None or not split.labelled or first.target is not None:
            yield from super().chunks(split)
            return
        size = self.encoder.max_length
        texts = (
            ids
            for chunk in in_chunks(itertools.chain([first], records))
            for ids in self._running(chunk, split)
        )
        for chunk in in_chunks(blocks(texts, size), max(1, BLOCK_TOKENS_A_CHUNK // size)):
            yield Examples.of({"tokens/ids": chunk})

    def _running(self, records: list[rows.TextRow], split: Split) -> list[list[int]]:
        """Lines keep their line breaks; a table's rows are documents, each with its end token."""
        split.rows += len(records)
        if split.read_as == "plain text":
            return self.encoder.ids([f"{record.text}\n" for record in records])
        texts = self.encoder.ids([rows.shown(record.text) for record in records])
        return [self.encoder.frame[0] + ids + [self.encoder.end_id] for ids in texts]

    def _prompts(self, records: list[rows.TextRow]) -> list[list[int]]:
        if isinstance(records[0].target, list):
            return [chat.prompt_ids(self.encoder, record.target, record.where) for record in records]
        texts = self.encoder.ids([rows.shown(record.text) for record in records])
        return [self.encoder.frame[0] + ids or [self.encoder.end_id] for ids in texts]

    def _with_targets(self, records: list[rows.TextRow]) -> Iterator[tuple[list[int], list[bool]]]:
        if isinstance(records[0].target, list):
            yield from (chat.ids_and_replies(self.encoder, record.target, record.where) for record in records)
            return
        targets = self.encoder.ids([record.target for record in records])
        for prompt, target in zip(self._prompts(records), targets, strict=True):
            yield prompt + target + [self.encoder.end_id], [False] * len(prompt) + [True] * (len(target) + 1)

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        if not split.labelled:
            prompts, room = self._prompts(records), self._prompt_room
            split.remarks[f"cut to their last {room} tokens"] += sum(len(ids) > room for ids in prompts)
            return Examples.of({"tokens/ids": [ids[-room:] for ids in prompts]})
        size, all_ids, all_learnt = self.encoder.max_length, [], []
        for ids, learnt in self._with_targets(records):
            split.remarks[rows.CUT] += len(ids) > size
            # A long prompt loses its start, down to half the length, before the target loses its end.
            start = max(0, min(len(ids) - size, (learnt + [True]).index(True) - size // 2))
            all_ids.append(ids[start : start + size])
            all_learnt.append(learnt[start : start + size])
        return Examples.of({"tokens/ids": all_ids, "tokens/learnt": all_learnt})

    def text_of(self, record: rows.TextRow) -> str:
        return rows.shown(record.text) or repr(record.target)

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if not split.labelled:
            return examples
        has_next = np.roll(examples.positions("tokens") > 0, -1)
        if "tokens/learnt" in examples.fields:
            has_next &= np.roll(examples["tokens/learnt"] > 0, -1)
        return examples.with_picks(has_next, np.roll(examples["tokens/ids"], -1))

    def packs(self, split: Split) -> bool:
        return split.labelled

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> Any:
        return model(batch=batch, noise=noise) if "picks/cells" in batch else None

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return {} if split.labelled else self.generated(model, batch)
