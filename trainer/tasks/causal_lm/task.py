"""Next-token prediction: continued pretraining on blocks of text, or supervised fine-tuning (SFT).

SFT learns only a target after its prompt, or an assistant's replies. tokenization/loss_masks.py and
tokenization/chat/ make those loss masks.
"""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.config import Config
from trainer.data import readers
from trainer.data.examples import RECORDS_A_CHUNK, Examples
from trainer.data.formats import fields, rows
from trainer.data.formats import prompts as forms
from trainer.data.formats.chat import Conversation
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub import generation_config
from trainer.hub.pretrained import Pretrained
from trainer.labels.merging import added
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.generation.logits import GenerationConfig
from trainer.models.transformer import Transformer
from trainer.tasks.base import Outputs
from trainer.tasks.encoding import encode_records
from trainer.tasks.language import BLOCK_TOKENS_A_CHUNK, NO_LIMIT, PROMPT_CUT, GeneratingTask, blocks
from trainer.tasks.parts import WholeFile
from trainer.tokenization import blocks as running_text
from trainer.tokenization import coverage, loss_masks, preview, prompting
from trainer.tokenization.chat import conversations as chat
from trainer.tokenization.chat.template import replace_template
from trainer.tokenization.loss_masks import MaskedSequence

_NOTHING_LEARNT = "with nothing to learn"
_FUSED = "with a token that spans prompt and target"
_SPACE_LEARNT = "whose prompt's last space is learnt with the target"


class CausalLM(GeneratingTask, WholeFile):
    name = "causal_lm"
    pipeline_tag = "text-generation"
    text_signature = "trainer.tasks.causal_lm.serving.CausalLMSignature"
    default_max_length = 1024
    as_chat = False  # whether a prompt is a user's turn, and its target the reply
    headed = False  # whether a bare request gets Alpaca's headings
    learns_chats = False
    learns_plain_prompts = False
    space_starts_target = False  # whether the space that ends a prompt was learnt in the target's first token
    _tuned_as_chat: bool | None = None  # None for somebody else's checkpoint

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        if config.data.chat_template:
            replace_template(source, config.data.chat_template)

    def scan(self, split: Split) -> Any:
        table = self._table(split)
        found = table and self._scan_fields(table, split)
        has_targets = isinstance(found, fields.TextFields) and found.main.target is not None
        return {
            "chats": isinstance(found, fields.ChatFields),
            "headed": isinstance(found, fields.TextFields) and found.needs_headings,
            "plain_prompts": has_targets or bool(split.target_path),
        }

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        return added(scans)

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        # The other modes write a prompt as the export's training did.
        remembered = {} if training else self.source.notes
        found = scan or {}
        wanted = self.config.data.as_chat
        self.as_chat = remembered.get("as_chat", False) if wanted is None else wanted
        self.headed = remembered.get("headed", False) or found.get("headed", False)
        self.learns_chats = self.as_chat or remembered.get("chats", not training or found.get("chats", False))
        self.space_starts_target = remembered.get("space_starts_target", False)
        tuning = found if training else remembered
        self.learns_plain_prompts = tuning.get("plain_prompts", False)
        if training or "as_chat" in remembered or remembered.get("task") == CausalLM.name:
            has_only_chats = tuning.get("chats", False) and not self.learns_plain_prompts
            self._tuned_as_chat = self.as_chat or has_only_chats
        if self.as_chat and not self.encoder.tokenizer.chat_template:
            raise UserError(f"Data.as_chat is True, but {self.source.name} has no chat template. Unset it.")

    def observe_training_data(self, splits: list[Split]) -> None:
        super().observe_training_data(splits)
        with_space = sum(split.remarks.get(_SPACE_LEARNT, 0) for split in splits)
        prompts = sum(split.rows for split in splits if split.longest_target)
        self.space_starts_target = 2 * with_space > prompts

    def encoding_settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "as_chat": self.as_chat,
            "headed": self.headed,
            "end": self.encoder.end_id,
        }
        settings["template"] = self.template.renderer.cache_key()
        if not self.config.data.predict:
            return settings
        lengths = {"limit": self.prompt_limit, "room": self.prompt_room}
        return settings | lengths | {"asks_as_chat": self.asks_as_chat, "space": self.space_starts_target}

    def exported_notes(self) -> dict[str, Any]:
        return {
            "as_chat": self.as_chat,
            "headed": self.headed,
            "chats": self.learns_chats,
            "chat_template_kwargs": self.template.variables,
            "plain_prompts": self.learns_plain_prompts,
            "space_starts_target": self.space_starts_target,
        }

    @functools.cached_property
    def asks_as_chat(self) -> bool:
        """Whether a plain prompt to answer becomes a user's turn."""
        if self.config.data.as_chat is not None:
            return self.config.data.as_chat
        if self._tuned_as_chat is not None:
            return self._tuned_as_chat
        # A base model may ship a template too, but does not stop at that template's end of turn.
        ends = generation_config.end_ids(self.generation)
        return bool(self.encoder.tokenizer.chat_template) and self.template.end_id in ends

    @functools.cached_property
    def prompter(self) -> prompting.Prompter:
        return prompting.Prompter(self.encoder, self.template)

    @functools.cached_property
    def template(self) -> chat.Template:
        variables = self.config.data.chat_template_kwargs
        if variables is None:
            variables = self.source.notes.get("chat_template_kwargs")
        return chat.Template(self.encoder, variables, self.schema.date)

    def taught_end_ids(self) -> list[int]:
        if self.learns_chats and self.template.end_id is not None:
            return [self.template.end_id, self.encoder.end_id]
        return [self.encoder.end_id]

    @property
    def prompt_room(self) -> int:
        """What a prompt beyond `prompt_limit` is cut to, so that positions are left to answer in."""
        positions = self.encoder.spec.body.max_length or NO_LIMIT
        return min(self.prompt_limit, max(positions - self.search.max_new_tokens, positions // 2))

    # Reading.

    def _table(self, split: Split) -> readers.Table | None:
        data = self.config.data
        if split.target_path or not readers.holds_records(split.path, data):
            return None
        return readers.open_table(split.path, data)

    def _fields(self, table: readers.Table, split: Split) -> fields.ChatFields | fields.TextFields:
        data = self.config.data
        fields.refuse_judgements(table, split, data)
        if chats := fields.of_chats(table, split, data):
            return chats
        named = split.labelled and data.target_column is not None
        # A scan comes before `setup`.
        as_chat = (self.as_chat or bool(data.as_chat)) if split.labelled else self.asks_as_chat
        return fields.of_texts(table, split, data, "required" if named else "optional", as_chat)

    def _scan_fields(
        self, table: readers.Table, split: Split
    ) -> fields.ChatFields | fields.TextFields | None:
        return self._fields(table, split)

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        """A conversation is a row with no text, whose target is its turns."""
        data = self.config.data
        table = self._table(split)
        if table is None:
            lines = (
                rows.aligned(split, split.target_path, data) if split.target_path else rows.texts(split, data)
            )
            prompts = (forms.PromptRow(forms.Prompt(line.text), line.target, line.where) for line in lines)
            return self._written(prompts, split, self.headed)
        return self._rows(table, split, self._fields(table, split))

    def _rows(
        self, table: readers.Table, split: Split, found: fields.ChatFields | fields.TextFields
    ) -> Iterator[rows.TextRow]:
        data = self.config.data
        if isinstance(found, fields.ChatFields):
            conversations = forms.conversations(table, split, data, found)
            return (prompting.clip_conversation(row, self._limit_for(split)) for row in conversations)
        headed = found.needs_headings or (self.headed and found.request.key != "prompt")
        return self._written(forms.prompts(table, split, data, found), split, headed)

    def _limit_for(self, split: Split) -> int:
        return self.encoder.max_length if split.labelled else self.prompt_limit

    def _is_turn(self, prompt: forms.Prompt, split: Split) -> bool:
        if split.labelled:
            return self.as_chat
        is_guess = self.config.data.as_chat is None
        return self.asks_as_chat and not (is_guess and self.template.wrote(rows.shown(prompt.request)))

    def _written(
        self, prompts: Iterable[forms.PromptRow], split: Split, headed: bool
    ) -> Iterator[rows.TextRow]:
        headed = headed and (split.labelled or not self.asks_as_chat)
        for row in prompts:
            is_running_text = split.labelled and row.target is None
            if is_running_text:
                yield rows.TextRow(row.prompt.request, None, row.where)
                continue
            prompt, target, where = prompting.clip_prompt(row, self._limit_for(split))
            if self._is_turn(prompt, split):
                yield rows.TextRow("", prompt.as_conversation(target if split.labelled else None), where)
            else:
                yield rows.TextRow(prompt.under_headings() if headed else prompt.as_written(), target, where)

    def prompt_row(self, text: str) -> rows.TextRow:
        """As a line of a file to predict is read."""
        return next(
            self._written([forms.PromptRow(forms.Prompt(text), None, "")], Split("predict", ""), self.headed)
        )

    def written_prompt(self, text: str) -> str:
        """That row as the tokenizer gets it."""
        row = self.prompt_row(text)
        return (
            self.template.prompt_text(row.target, "", Split("predict", ""))
            if isinstance(row.target, Conversation)
            else rows.shown(row.text)
        )

    def encode_file(self, split: Split) -> Iterator[Examples]:
        texts = self.read(split)
        first = next(texts, None)
        if first is None or not split.labelled or first.target is not None:
            yield from encode_records(self, split)
            if split.rows and split.remarks[_NOTHING_LEARNT] == split.rows:
                raise UserError(
                    f'{split.path} has nothing to learn: every reply is empty, or has a "weight" of 0.'
                )
            return
        if self.config.data.as_chat:
            raise UserError(f"Data.as_chat is True, but {split.path} has no targets to be the replies.")
        size = self.encoder.max_length
        ids = self._running(self._counted(itertools.chain([first], texts), split), split)
        for chunk in chunked(blocks(ids, size), max(1, BLOCK_TOKENS_A_CHUNK // size)):
            yield coverage.count_in_blocks(self.encoder, Examples.of({"tokens/ids": chunk}), split)

    # Encoding.

    @staticmethod
    def _counted(texts: Iterable[rows.TextRow], split: Split) -> Iterator[str]:
        for row in texts:
            if split.count_row():
                yield rows.shown(row.text)

    def running_text(self, split: Split) -> Iterator[str] | None:
        texts = self.read(split)
        first = next(texts, None)
        if not isinstance(first, rows.TextRow) or first.target is not None:
            return None
        return (rows.shown(row.text) for row in itertools.chain([first], texts))

    def _running(self, texts: Iterable[str], split: Split) -> Iterator[list[int]]:
        """Plain text is one text, line breaks and all. A table's rows are documents, each with its end."""
        encoder = self.encoder
        if split.read_as != "plain text":
            for chunk in chunked(texts, RECORDS_A_CHUNK):
                yield from map(self._document, chunk, running_text.ids_of_each(encoder, chunk))
            return
        lines = (f"{text}\n" for text in texts)
        whole = running_text.ids_of(encoder, lines)
        opening = next(whole)
        yield loss_masks.missing_start(encoder, opening) + opening
        yield from whole

    def _document(self, text: str, ids: list[int]) -> list[int]:
        return loss_masks.missing_start(self.encoder, ids) + ids + loss_masks.missing_end(self.encoder, text)

    def _passages(self, records: list[rows.TextRow], split: Split) -> list[MaskedSequence]:
        whole = self.prompter.encode_passages(records, split)
        longest = max(passage.measure_longest_target() for passage in whole)
        split.longest_target = max(split.longest_target, min(longest, self.encoder.max_length))
        for record, passage in zip(records, whole, strict=True):
            if isinstance(record.target, str):
                split.remarks[coverage.EMPTY] += not record.target.strip()
                split.remarks[_SPACE_LEARNT] += passage.fused and rows.shown(record.text).endswith(" ")
        return whole

    def _loses_space(self, record: rows.TextRow) -> bool:
        """The model never saw that space as a token of its own, so it is left to write the space itself."""
        return self.space_starts_target and rows.shown(record.text).endswith(" ")

    @staticmethod
    def _drop_last_space(record: rows.TextRow) -> rows.TextRow:
        return record._replace(text=rows.shown(record.text)[:-1])

    def _encode_prompts(self, records: list[rows.TextRow], split: Split) -> Examples:
        given = [self._drop_last_space(row) if self._loses_space(row) else row for row in records]
        whole = self.prompter.encode_prompts(given, split)
        room = self.prompt_room
        limit = self.prompt_limit
        cut = [self.prompter.cut_prompt(*each, room, limit) for each in zip(records, whole, strict=True)]
        is_cut = [len(ids) > limit for ids in whole]
        split.remarks[f"cut, being over {limit} tokens"] += sum(is_cut)
        return Examples.of({"tokens/ids": cut, PROMPT_CUT: is_cut})

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        if not split.labelled:
            return self._encode_prompts(records, split)
        whole = self._passages(records, split)
        targets = [
            coverage.Target(passage.target, passage.learnt_ids(), record.where)
            for passage, record in zip(whole, records, strict=True)
        ]
        coverage.count(self.encoder, targets, split)
        size = self.encoder.max_length
        split.remarks[rows.CUT] += sum(len(passage.ids) > size for passage in whole)
        split.remarks[_NOTHING_LEARNT] += sum(not target.ids for target in targets)
        split.remarks[_FUSED] += sum(passage.fused for passage in whole)
        if split.remarks[_FUSED] > split.remarks[_SPACE_LEARNT]:
            split.notice(
                f"In some rows of {split.path}, one token holds the prompt's end and the target's start. "
                "Such a prompt ends in another token when it stands alone. End prompts with a line break, "
                "or start targets with their space."
            )
        cut = [loss_masks.cut(self.encoder, passage, size) for passage in whole]
        return Examples.of(
            {"tokens/ids": [each.ids for each in cut], "tokens/learnt": [each.learnt for each in cut]}
        )

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        ids = example["tokens/ids"]
        is_learnt = np.zeros(len(ids), bool)
        if "picks/positions" in example:
            is_learnt[example["picks/positions"] + 1] = True
        return preview.marked(self.encoder, ids, is_learnt)

    def text_of(self, record: rows.TextRow) -> str:
        if isinstance(record.target, Conversation):
            prompt = prompting.take_prompt(record.target)
            return json.dumps([prompt.messages, prompt.variables], ensure_ascii=False, default=str)
        return rows.shown(record.text) or repr(record.target)

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        line = super().predict(record, outputs)
        return line | {"text": line["text"].removeprefix(" ")} if self._loses_space(record) else line

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if not split.labelled:
            return examples
        has_next = np.roll(examples.positions("tokens") > 0, -1)
        if "tokens/learnt" in examples.fields:
            has_next &= np.roll(examples["tokens/learnt"] > 0, -1)
        return examples.with_picks(has_next, np.roll(examples["tokens/ids"], -1))

    def packs(self, split: Split) -> bool:
        return split.labelled

    def generation_for(self, split: Split) -> GenerationConfig | None:
        return None if split.labelled else self.search

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> Any:
        return model(batch=batch, noise=noise) if batch.has_label_positions else None

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return {} if split.labelled else self.generated(model, batch)
