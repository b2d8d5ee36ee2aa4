"""Masked language modelling on blocks of text, with an optional sentence objective."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import chunked, spy

from trainer.data.batching.order import hashed, uniform
from trainer.data.examples import RECORDS_A_CHUNK, Examples, starts_of
from trainer.data.formats import fields, prompts, rows
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.layers.dropout import DropoutRng
from trainer.layers.vocabulary_loss import token_scores
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Outputs, Scores, by_row, settings_property
from trainer.tasks.encoding import encode_records
from trainer.tasks.language import BLOCK_TOKENS_A_CHUNK, LanguageTask, cut_into_blocks
from trainer.tasks.masked_lm import sentence_pairs
from trainer.tasks.masked_lm.settings import MaskedLMSettings
from trainer.tasks.parts import WholeFile
from trainer.tokenization import blocks, coverage, preview

_CHOOSE, _REPLACE, _RANDOM_ID = range(3)  # separate streams of draws


class MaskedLM(LanguageTask, WholeFile):
    name = "masked_lm"
    pipeline_tag = "fill-mask"
    text_signature = "trainer.tasks.masked_lm.serving.MaskedLMSignature"
    term = "masked_lm"
    options = settings_property(MaskedLMSettings)

    def setup(self, scan: Any, training: bool) -> None:
        self.objective = self.options.sentence_objective
        tokenizer = self.encoder.tokenizer
        self.source.architecture(self.head())  # This raises if the family has no such head.
        if tokenizer.mask_token_id is None:
            raise UserError(f"The tokenizer of {self.source.name} has no mask token.")
        self.unmaskable = [each for each in tokenizer.all_special_ids if each != tokenizer.unk_token_id]

    def head(self) -> HeadRequest:
        return HeadRequest("pretraining" if self.objective else self.name)

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        data = self.config.data
        table = rows.open_table(split, data) if split.labelled else None
        if table is None:
            return rows.read_texts(split, data)
        texts = prompts.read_prompts(table, split, data, fields.find_text_fields(table, split, data, "none"))
        return (rows.TextRow(text.prompt.request, None, text.where) for text in texts)

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        return Examples.of(self.encoder.encode_rows(records, split, once=True))

    def running_text(self, split: Split) -> Iterator[str]:
        return (rows.join_pair(record.text) for record in self.read(split))

    def _read_lines(self, split: Split) -> Iterator[str]:
        for record in self.read(split):
            if not split.count_row():
                continue
            yield rows.join_pair(record.text)
            if split.read_as != "plain text":
                yield ""  # each row of a table is a document

    def _encode_running_text(self, split: Split) -> Iterator[list[int]]:
        """Tokenises a plain file as one text, or each row of a table as a text of its own."""
        encoder = self.encoder
        _, lines = spy(self._read_lines(split))  # Reading one line sets `split.read_as`.
        if split.read_as == "plain text":
            return blocks.ids_of(encoder, (f"{line}\n" for line in lines))
        texts = (ids for chunk in chunked(lines, RECORDS_A_CHUNK) for ids in encoder.ids(chunk))
        return map(encoder.strip_special_tokens, texts)

    def encode_file(self, split: Split) -> Iterator[Examples]:
        if not split.labelled:
            return encode_records(self, split)
        return (coverage.count_in_blocks(self.encoder, chunk, split) for chunk in self._encode_blocks(split))

    def _encode_blocks(self, split: Split) -> Iterator[Examples]:
        encoder = self.encoder
        before, after = encoder.frame
        count = max(2, BLOCK_TOKENS_A_CHUNK // encoder.max_length)
        if not self.objective:
            room = encoder.max_length - len(before) - len(after)
            for chunk in chunked(cut_into_blocks(self._encode_running_text(split), room), count):
                yield Examples.of({"tokens/ids": [before + block + after for block in chunk]})
            return
        size = max(1, (encoder.max_length - len(before) - 2 * len(after)) // 2)
        neighbours = sentence_pairs.make_pairs(encoder, self._read_lines(split), size)
        for number, pairs in enumerate(chunked(neighbours, count)):
            pairs, labels = sentence_pairs.corrupt_pairs(pairs, self.objective, number * count)
            halves = [(before + first + after, second + after) for first, second in pairs]
            columns = {"tokens/ids": [first + second for first, second in halves], "examples/labels": labels}
            types = [[0] * len(first) + [int(encoder.has_segments)] * len(second) for first, second in halves]
            yield Examples.of(columns | {"tokens/types": types})

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        ids = examples["tokens/ids"]
        tokenizer = self.encoder.tokenizer
        if not split.labelled:
            return examples.with_label_positions(ids == tokenizer.mask_token_id, ids)
        owners = examples.owners("tokens")
        lengths = examples.lengths["tokens"]
        # Evaluation masks the same tokens every time, whatever the seed.
        draw = (self.config.run.seed, epoch + 1) if split.name == "train" else (0, 0)
        keys = (*draw, examples["examples/index"][owners], examples.positions("tokens"))
        maskable = ~np.isin(ids, self.unmaskable)
        # A fixed count for each example, so that a static shape can hold any batch.
        available = np.bincount(owners[maskable], minlength=len(examples))
        counts = np.maximum(np.round(available * self.options.mask_rate), 1)
        ranks = np.empty(len(ids), np.int64)
        ranks[np.lexsort((hashed(_CHOOSE, *keys), ~maskable, owners))] = np.arange(len(ids))
        chosen = maskable & (ranks - starts_of(lengths)[owners] < counts[owners])
        draws = uniform(_REPLACE, *keys)
        vocab_size = min(tokenizer.vocab_size, self.encoder.spec.body.vocabulary)
        random_ids = (uniform(_RANDOM_ID, *keys) * vocab_size).astype(int)
        replaced = np.select([draws < 0.8, draws < 0.9], [tokenizer.mask_token_id, random_ids], ids)
        masked = examples.updated({"tokens/ids": np.where(chosen, replaced, ids)})
        return masked.with_label_positions(chosen, ids)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        """The tokens to restore are shown as they were before masking."""
        ids = example["tokens/ids"].copy()
        ids[example["picks/positions"]] = example["picks/labels"]
        text = preview.marked(self.encoder, ids, np.isin(np.arange(len(ids)), example["picks/positions"]))
        if "examples/labels" not in example:
            return text
        verdict = "false" if example["examples/labels"] else "true"
        return f"{text} → {preview.mark_target(f'{self.objective}: {verdict}')}"

    def max_label_positions(self, split: Split, positions: int, examples: int) -> int:
        rate = self.options.mask_rate if split.labelled else 1
        return math.ceil(positions * rate) + examples

    def weights(self, examples: Examples) -> dict[str, float]:
        return super().weights(examples) | ({self.objective: len(examples)} if self.objective else {})

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        """Returns the states at the masked positions, then each example's state for a sentence objective."""
        read = batch.label_indices
        if self.objective:
            read = tf.concat([read, model.example_cells(batch)], 0)
        return model(batch=batch, noise=noise, read=read)

    def gather_label_states(self, hidden: Any, batch: Batch) -> tf.Tensor:
        return hidden[: tf.size(batch.label_indices)] if self.objective else hidden

    def _sentence_logits(
        self, model: Transformer, hidden: tf.Tensor, batch: Batch, noise: DropoutRng
    ) -> tf.Tensor:
        pooled = hidden[tf.size(batch.label_indices) :]
        return model.heads["sentence"](pooled, noise=noise.over(batch.example_ids))

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        losses = super().losses(model, hidden, batch, noise)
        if self.objective:
            logits = self._sentence_logits(model, hidden, batch, noise)
            wanted = tf.one_hot(batch["examples/labels"], 2) * batch.example_mask[:, None]
            losses[self.objective] = -tf.reduce_sum(wanted * tf.nn.log_softmax(logits))
        return losses

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        scoring = model.heads["language"].scoring(self.gather_label_states(hidden, batch))
        losses, best = token_scores(scoring, batch.label_ids, model.operations)
        outputs = {"picks/best": best, "picks/loss": losses}  # The loss reveals logits that are not finite.
        if self.objective and split.labelled:
            logits = self._sentence_logits(model, hidden, batch, DropoutRng())
            outputs["examples/best"] = tf.argmax(logits, -1, tf.int32)
        return outputs

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        logits = model.heads["language"](model(batch=batch, noise=DropoutRng()), noise=DropoutRng())
        return {"logits": by_row(logits, batch)}

    def predict(self, record: rows.TextRow, outputs: Outputs) -> dict[str, Any]:
        tokenizer = self.encoder.tokenizer
        tokens = [tokenizer.decode([int(best)]).strip() for best in outputs[0]["picks/best"]]
        text, *rest = rows.join_pair(record.text).split(tokenizer.mask_token, len(tokens))
        filled = "".join(token + part for token, part in zip(tokens, rest, strict=False))
        return {"text": text + filled, "tokens": tokens}

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        right = masked = pairs = right_pairs = 0
        for _, (output,) in results:
            right += int((output["picks/best"] == output["picks/labels"]).sum())
            masked += len(output["picks/best"])
            if self.objective:
                pairs += 1
                right_pairs += int(output["examples/best"] == output["examples/labels"])
        metrics = {"accuracy": right / max(1, masked)}
        return Scores(metrics | ({f"{self.objective}_accuracy": right_pairs / pairs} if pairs else {}))
