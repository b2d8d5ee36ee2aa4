"""Text to text with an encoder-decoder, scored on what it generates."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from trainer.data.examples import Examples
from trainer.data.formats import fields, rows
from trainer.data.formats import prompts as forms
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.metrics.classification import WorstMistakes
from trainer.metrics.generation import ROUGE, Rouge, corpus_scores
from trainer.models.generation.logits import GenerationConfig
from trainer.tasks.base import Outputs, Scores
from trainer.tasks.language import PROMPT_CUT, GeneratingTask, Question
from trainer.tokenization import coverage, preview
from trainer.tokenization.tokenizer import TRUNCATED, checked_length


class Seq2Seq(GeneratingTask):
    name = "seq2seq"
    pipeline_tag = None  # The Hub has translation and summarization, and we cannot tell which this is.

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        if self.config.data.as_chat:
            raise UserError(
                "Data.as_chat is for causal_lm: an encoder-decoder has no chat template. Unset it."
            )
        limit = self.source.architecture(self.head()).spec.stacks[-1].max_length
        wanted = self.config.data.max_target_length
        usual = self.encoder.max_length
        name = self.source.name
        self.max_target_length = checked_length(wanted, limit, usual, "Data.max_target_length", name)
        # A training job evaluates at its training length, since its memory was planned for that.
        self.source_limit = self.encoder.max_length if training else self.prompt_limit
        self.start_id = self.search.start_id

    def encoding_settings(self) -> dict[str, Any]:
        lengths = {"source_length": self.source_limit, "target_length": self.max_target_length}
        return {"start": self.start_id, "end": self.taught_end_ids()} | lengths

    def taught_end_ids(self) -> list[int]:
        return self.encoder.frame[1][-1:] or [self.encoder.end_id]

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        data = self.config.data
        if table := rows.open_table(split, data):
            found = fields.find_fields(table, split, data, "required" if split.labelled else "optional")
            if isinstance(found, fields.ChatFields):
                prompts = forms.read_exchanges(table, split, data, found)
            else:
                prompts = forms.read_prompts(table, split, data, found)
            return (rows.TextRow(prompt.for_encoder(), target, where) for prompt, target, where in prompts)
        if split.labelled and not split.target_path:
            raise UserError(
                f"{split.path} is plain text, so it has no targets. Set Data.{split.name}_target to the file "
                "with a target on each line, or use a table."
            )
        return rows.read_texts(split, data)

    def _encode_sources(self, records: list[rows.TextRow], split: Split) -> dict[str, Any]:
        columns, cut = self.encoder.framed([record.text for record in records], self.source_limit, once=True)
        split.remarks[rows.CUT] += cut
        is_cut = columns.pop(TRUNCATED) if isinstance(records[0].text, str) else columns[TRUNCATED]
        return columns if split.labelled else columns | {PROMPT_CUT: is_cut}

    def _make_labels(self, framed: list[int]) -> list[int]:
        # BERT's [CLS] is the decoder's start token: it is fed, never predicted.
        labels = framed[1:] if framed[0] == self.start_id and len(framed) > 1 else framed
        # A tokenizer that adds no end token would leave the model unable to stop.
        (end_id,) = self.taught_end_ids()
        if labels[-1] != end_id and len(labels) < self.max_target_length:
            return [*labels, end_id]
        return labels

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        columns = self._encode_sources(records, split)
        if not split.labelled:
            return Examples.of(columns)
        texts = [record.target for record in records]
        encoded, cut = self.encoder.framed(texts, self.max_target_length, once=True)
        split.remarks["cut at Data.max_target_length"] += cut
        split.remarks[coverage.EMPTY] += sum(not text.strip() for text in texts)
        labels = [self._make_labels(ids) for ids in encoded["tokens/ids"]]
        split.longest_target = max(split.longest_target, *map(len, labels))
        targets = [(row.target, ids, row.where) for row, ids in zip(records, labels, strict=True)]
        coverage.count_in_targets(self.encoder, targets, split)
        columns["targets/ids"] = [[self.start_id, *ids[:-1]] for ids in labels]
        columns["targets/labels"] = labels
        return Examples.of(columns)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        if PROMPT_CUT in example:
            return preview.plain(self.encoder, example["tokens/ids"])
        return super().describe_example(example)

    def text_of(self, record: rows.TextRow) -> str:
        return rows.join_pair(record.text)

    def as_question(self, record: rows.TextRow) -> Question:
        return Question(record, self.text_of(record), record.target)

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if not split.labelled:
            return examples
        labels = examples["targets/labels"]
        return examples.with_label_positions(np.ones(len(labels), bool), labels, "targets")

    def generation_for(self, split: Split) -> GenerationConfig | None:
        return None if split.name == "train" else self.search

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        rouge = Rouge()
        worst = WorstMistakes()
        texts = []
        references = []
        rouges = []
        for record, outputs in results:
            texts.append(self.predict(record, outputs)["text"])
            references.append(record.target)
            rouges.append(rouge.score_pair(record.target, texts[-1]))
            if rouges[-1][-1] < 1:
                worst.add(1 - rouges[-1][-1], self.text_of(record), record.target, texts[-1])
        upper, lower = self.encoder.ids(["The", "the"])
        metrics = corpus_scores(texts, references, lowercase=upper == lower)
        return Scores(metrics | dict(zip(ROUGE, np.mean(rouges, 0).tolist(), strict=True)), worst.to_list())
