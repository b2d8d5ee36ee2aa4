"""Next-token prediction: continued pretraining on blocks of text, or supervised fine-tuning (SFT).

formats.py reads the records, and sft.py tokenises those that have a target or replies.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from more_itertools import chunked

from trainer.config import Config
from trainer.data import readers
from trainer.data.examples import RECORDS_A_CHUNK, Examples
from trainer.data.formats import fields, rows
from trainer.data.formats.chat import Conversation, write_turns
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.pretrained import Pretrained
from trainer.labels.merging import merge_scans
from trainer.models.generation.logits import GenerationConfig
from trainer.tasks.base import Outputs
from trainer.tasks.causal_lm.formats import PromptFormat, identify_prompt, take_prompt
from trainer.tasks.causal_lm.sft import NOTHING_TO_LEARN, SPACE_IN_TARGET, SFTEncoder
from trainer.tasks.encoding import encode_records
from trainer.tasks.language import (
    BLOCK_TOKENS_A_CHUNK,
    NO_LIMIT,
    PROMPT_CUT,
    GeneratingTask,
    Question,
    cut_into_blocks,
)
from trainer.tasks.parts import WholeFile
from trainer.tokenization import blocks, coverage, loss_masks, preview


class CausalLM(GeneratingTask, WholeFile):
    name = "causal_lm"
    pipeline_tag = "text-generation"
    text_signature = "trainer.tasks.causal_lm.serving.CausalLMSignature"
    default_max_length = 1024
    space_starts_target = False  # whether the space that ends a prompt was learnt in the target's first token

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        self.format = PromptFormat(self)

    def _scan_fields(self, table: readers.Table, split: Split) -> fields.Fields | None:
        return self.format.choose_fields(table, split)

    def scan(self, split: Split) -> Any:
        table = rows.open_table(split, self.config.data)
        return self.format.scan(self._scan_fields(table, split) if table else None, split)

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        return merge_scans(scans)

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        # The other modes write a prompt as the export's training did.
        remembered = {} if training else self.source.notes
        self.format.choose(scan or {}, remembered, training)
        self.space_starts_target = remembered.get("space_starts_target", False)

    def observe_training_data(self, splits: list[Split]) -> None:
        super().observe_training_data(splits)
        with_space = sum(split.remarks.get(SPACE_IN_TARGET, 0) for split in splits)
        prompts = sum(split.rows for split in splits if split.longest_target)
        self.space_starts_target = 2 * with_space > prompts

    def prompt_settings(self) -> dict[str, Any]:
        """What decides how a prompt to answer is encoded."""
        writing = {"asks_as_chat": self.format.asks_as_chat, "space": self.space_starts_target}
        return {"limit": self.prompt_limit, "room": self.prompt_room} | writing

    def encoding_settings(self) -> dict[str, Any]:
        return self.format.encoding_settings() | (self.prompt_settings() if self.config.data.predict else {})

    def exported_notes(self) -> dict[str, Any]:
        return self.format.exported_notes() | {"space_starts_target": self.space_starts_target}

    @functools.cached_property
    def sft(self) -> SFTEncoder:
        return SFTEncoder(self.encoder, self.format.template)

    def taught_end_ids(self) -> list[int]:
        end_of_turn = self.format.template.end_id if self.format.learns_chats else None
        return [self.encoder.end_id] if end_of_turn is None else [end_of_turn, self.encoder.end_id]

    @property
    def prompt_room(self) -> int:
        """The length to which a prompt over `prompt_limit` is cut, leaving positions for the answer."""
        positions = self.encoder.spec.body.max_length or NO_LIMIT
        return min(self.prompt_limit, max(positions - self.search.max_new_tokens, positions // 2))

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        return self.format.read(split)

    def encode_file(self, split: Split) -> Iterator[Examples]:
        texts = self.running_text(split) if split.labelled else None
        if texts is None:
            yield from encode_records(self, split)
            if split.rows and split.remarks[NOTHING_TO_LEARN] == split.rows:
                raise UserError(
                    f'{split.path} has nothing to learn: every reply is empty, or has a "weight" of 0.'
                )
            return
        if self.config.data.as_chat:
            raise UserError(f"Data.as_chat is True, but {split.path} has no targets to be the replies.")
        size = self.encoder.max_length
        ids = self._encode_running_text((text for text in texts if split.count_row()), split)
        for chunk in chunked(cut_into_blocks(ids, size), max(1, BLOCK_TOKENS_A_CHUNK // size)):
            yield coverage.count_in_blocks(self.encoder, Examples.of({"tokens/ids": chunk}), split)

    def running_text(self, split: Split) -> Iterator[str] | None:
        texts = self.read(split)
        first = next(texts, None)
        if not isinstance(first, rows.TextRow) or first.target is not None:
            return None
        return (rows.join_pair(row.text) for row in itertools.chain([first], texts))

    def _encode_running_text(self, texts: Iterable[str], split: Split) -> Iterator[list[int]]:
        """Tokenises a plain file as one text, or each row of a table as a document with an end token."""
        encoder = self.encoder
        if split.read_as != "plain text":
            for chunk in chunked(texts, RECORDS_A_CHUNK):
                yield from map(self._add_special_tokens, chunk, blocks.ids_of_each(encoder, chunk))
            return
        lines = (f"{text}\n" for text in texts)
        whole = blocks.ids_of(encoder, lines)
        opening = next(whole)
        yield loss_masks.missing_start(encoder, opening) + opening
        yield from whole

    def _add_special_tokens(self, text: str, ids: list[int]) -> list[int]:
        return loss_masks.missing_start(self.encoder, ids) + ids + loss_masks.missing_end(self.encoder, text)

    def _loses_space(self, record: rows.TextRow) -> bool:
        """Whether a prompt's last space is dropped, since the model learnt it as part of the next token."""
        return self.space_starts_target and rows.join_pair(record.text).endswith(" ")

    def _drop_last_space(self, row: rows.TextRow) -> rows.TextRow:
        return row._replace(text=rows.join_pair(row.text)[:-1]) if self._loses_space(row) else row

    def _encode_prompts(self, records: list[rows.TextRow], split: Split) -> Examples:
        whole = self.sft.encode_prompts(list(map(self._drop_last_space, records)), split)
        room = self.prompt_room
        limit = self.prompt_limit
        cut = [self.sft.cut_prompt(*each, room, limit) for each in zip(records, whole, strict=True)]
        is_cut = [len(ids) > limit for ids in whole]
        split.remarks[f"cut, being over {limit} tokens"] += sum(is_cut)
        return Examples.of({"tokens/ids": cut, PROMPT_CUT: is_cut})

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        return self.sft.encode(records, split) if split.labelled else self._encode_prompts(records, split)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        ids = example["tokens/ids"]
        loss_mask = np.zeros(len(ids), bool)
        if "picks/positions" in example:
            loss_mask[example["picks/positions"] + 1] = True
        return preview.marked(self.encoder, ids, loss_mask)

    def text_of(self, record: rows.TextRow) -> str:
        return identify_prompt(record)

    def as_question(self, record: Any) -> Question | None:
        if not isinstance(record, rows.TextRow):
            return None
        if not isinstance(record.target, Conversation):
            return Question(record, rows.join_pair(record.text), record.target)
        prompt = take_prompt(record.target)
        replies = record.target.messages[len(prompt.messages) :]
        expected = replies[0]["content"] if replies else None
        return (
            Question(record._replace(target=prompt), write_turns(prompt.messages), expected)
            if prompt.messages
            else None
        )

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        line = super().predict(record, outputs)
        return line | {"text": line["text"].removeprefix(" ")} if self._loses_space(record) else line

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if not split.labelled:
            return examples
        has_next = np.roll(examples.positions("tokens") > 0, -1)
        if "tokens/learnt" in examples.fields:
            has_next &= np.roll(examples["tokens/learnt"] > 0, -1)
        return examples.with_label_positions(has_next, np.roll(examples["tokens/ids"], -1))

    def generation_for(self, split: Split) -> GenerationConfig | None:
        return None if split.labelled else self.search
