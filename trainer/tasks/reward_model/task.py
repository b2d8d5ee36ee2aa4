"""A reward model: a scalar head that learns from preference pairs, with the Bradley-Terry loss."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.formats import chat, fields, rows
from trainer.data.readers.cells import as_text, is_number, short_repr
from trainer.data.readers.columns import find_first_named, list_columns
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.labels.merging import merge_scans
from trainer.labels.vocabulary import Labels
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import MEASURE, Losses, Outputs, Task, settings_property
from trainer.tasks.causal_lm.formats import RecordFormat, identify_prompt
from trainer.tasks.classification.sequence_head import choose_pad_id, sequence_logits
from trainer.tasks.dpo.data import Pair, has_pair_columns
from trainer.tasks.dpo.pairs import CHOSEN_LENGTH, PairEncoder, refuse_only_identical_pairs, separate_texts
from trainer.tasks.encoding import encode_records
from trainer.tasks.parts import Batching, Exporting, FrozenModel, PretrainedHead, Serving, Setup, WholeFile
from trainer.tasks.reward_model.settings import RewardModelSettings
from trainer.tokenization import loss_masks, preview
from trainer.tokenization.loss_masks import MaskedSequence
from trainer.tokenization.tokenizer import TRUNCATED

_HEAD = "classification"
_WANTED_MARGIN = "examples/margin"
_MARGIN = f"{MEASURE}reward_margin"
_ACCURACY = f"{MEASURE}reward_accuracy"


class RatedPair(NamedTuple):
    pair: Pair
    margin: float  # by which the chosen reply should score higher


def _parse_margin(row: readers.Row, index: int) -> float:
    cell = row.values[index]
    text = "" if isinstance(cell, list | dict) else as_text(cell)
    if not (is_number(text) and math.isfinite(float(text))):
        raise UserError(f'{row.where}: "margin" is {short_repr(cell)}, but must be a number. Use 0 for none.')
    return float(text)


def _with_margins(pairs: Iterator[Pair], table: readers.Table) -> Iterator[RatedPair]:
    column = find_first_named(list_columns(table), ("margin",))
    if column is None:
        return (RatedPair(pair, 0.0) for pair in pairs)
    margins = (_parse_margin(row, column.index) for row in table.rows())
    return (RatedPair(*each) for each in zip(pairs, margins, strict=True))


class RewardModel(Task, Setup, PretrainedHead, Batching, WholeFile, FrozenModel, Exporting, Serving):
    name = "reward_model"
    pipeline_tag = "text-classification"
    default_max_length = 1024
    texts_per_example = 2
    takes_conversations = True
    takes_pairs = True
    options = settings_property(RewardModelSettings)

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        self.format = RecordFormat(self)
        self.pairs = PairEncoder(self.format)

    def scan(self, split: Split) -> Any:
        table = readers.open_table(split.path, self.config.data)
        return self.format.scan(self.pairs.chosen_fields(table, split), split)

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        return merge_scans(scans)

    def setup(self, scan: Any, training: bool) -> None:
        self.format.choose(scan or {}, {} if training else self.source.notes, training)
        if not training and self.config.data.as_chat is None and self.format.tuned_as_chat:
            self.format.as_chat = True  # It has seen only conversations, so plain rows become such.
        stored = Labels.stored(self.source, _HEAD)
        self.new_output = not stored or len(stored.names) != 1
        if self.new_output and not training:
            raise UserError(
                f"{self.source.name} has no trained head that gives one score. Train it first, then set "
                "Model.name to the run's model/ folder."
            )
        self.pad_id = choose_pad_id(self, training)

    def head(self) -> HeadRequest:
        return HeadRequest(_HEAD, 1)

    def disables_dropout(self) -> bool:
        return self.options.disable_dropout

    def encoding_settings(self) -> dict[str, Any]:
        return self.format.encoding_settings()

    # Reading and encoding. A file to predict holds pairs, or one text in each row.

    def read(self, split: Split) -> Iterator[RatedPair | rows.TextRow]:
        if split.labelled:
            table = readers.open_table(split.path, self.config.data)
            yield from _with_margins(self.pairs.read(split), table)
            return
        with_replies = replace(split, reads_replies=True)
        found = rows.open_table(split, self.config.data)
        if found and has_pair_columns(found):
            yield from (RatedPair(pair, 0.0) for pair in self.pairs.read(with_replies))
        elif found:
            yield from self.format.read_table(found, with_replies, self._find_replies(found, with_replies))
        else:
            yield from self.format.read(with_replies)
        split.read_as = with_replies.read_as

    def _find_replies(self, table: readers.Table, split: Split) -> fields.Fields:
        """Two columns without names are a prompt and its reply. Half of a row is never scored alone."""
        data = self.config.data
        if not table.has_header and len(table.columns) == 2 and data.text_column in (None, 0):
            data = replace(data, text_column=0, pair_column=None, target_column=1)
            return fields.find_fields(table, split, data, "required", self.format.as_chat)
        found = self.format.choose_fields(table, split)
        if isinstance(found, fields.TextFields) and found.main.target is None and data.text_column is None:
            others = [each for each in list_columns(table) if each.index not in found.main.used]
            texts = [each for each in others if not (each.is_id or each.numeric)]
            if texts and found.request.key != "text":
                raise UserError(
                    f"{table.path}: only {found.request.title} would be scored, without "
                    f"{fields.join_titles(texts)}. Name the reply in Data.target_column, or set "
                    f"Data.text_column to {found.request.title} to score it alone."
                )
        return found

    def text_of(self, record: RatedPair | rows.TextRow) -> str:
        return identify_prompt(record.pair.prompt if isinstance(record, RatedPair) else record)

    def encode_file(self, split: Split) -> Iterator[Examples]:
        yield from encode_records(self, split)
        if split.labelled:
            refuse_only_identical_pairs(split)

    def _tokenize_text(self, row: rows.TextRow, split: Split) -> MaskedSequence:
        """Gives a text the tokens that it would have as one side of a pair."""
        if row.target is None or row.target == chat.make_turn("user", ""):  # The latter is a blank row.
            row = rows.TextRow("", rows.join_pair(row.text), row.where)
            (ids,) = self.encoder.ids([row.target])
            start = loss_masks.missing_start(self.encoder, ids)
            ids = start + ids + loss_masks.missing_end(self.encoder, row.target)
            return MaskedSequence(ids, [True] * len(ids), row.target)
        (sequence,) = self.pairs.sft.encode_with_loss_masks([row], split)
        return sequence

    def _encode_texts(self, records: list[rows.TextRow], split: Split) -> Examples:
        size = self.encoder.max_length
        whole = [self._tokenize_text(row, split) for row in records]
        is_cut = [len(sequence.ids) > size for sequence in whole]
        split.remarks[rows.CUT] += sum(is_cut)
        ids = [loss_masks.truncate(self.encoder, [sequence], size)[0].ids for sequence in whole]
        return Examples.of({"tokens/ids": ids, TRUNCATED: is_cut})

    def encode(self, records: list[Any], split: Split) -> Examples:
        if not isinstance(records[0], RatedPair):
            return self._encode_texts(records, split)
        whole = self.pairs.tokenize([record.pair for record in records], split)
        examples = self.pairs.join(whole, split)
        if split.labelled:
            return examples.updated({_WANTED_MARGIN: np.array([record.margin for record in records])})
        lengths = np.array([[len(side.ids) for side in sides] for sides in whole])
        return examples.updated({TRUNCATED: lengths.max(1) > self.encoder.max_length})

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        if CHOSEN_LENGTH in example:
            return self.pairs.describe(example)
        return preview.plain(self.encoder, example["tokens/ids"])

    # The scores and the loss.

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        """[examples, 2] scores of pairs, or [examples, 1] of single texts."""
        if CHOSEN_LENGTH not in batch:
            return sequence_logits(model, batch, noise, self.pad_id)
        return tf.reshape(sequence_logits(model, separate_texts(batch), noise, self.pad_id), [-1, 2])

    def weights(self, examples: Examples) -> dict[str, float]:
        return dict.fromkeys(("loss", _MARGIN, _ACCURACY), len(examples))

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        chosen, rejected = tf.unstack(hidden, 2, axis=1)
        margins = chosen - rejected
        losses = tf.nn.softplus(batch[_WANTED_MARGIN] - margins)
        if coefficient := self.options.center_rewards_coefficient:
            losses += coefficient * tf.square(chosen + rejected)
        each = {"loss": losses, _MARGIN: margins, _ACCURACY: tf.cast(margins > 0, tf.float32)}
        return {term: tf.reduce_sum(values * batch.example_mask) for term, values in each.items()}

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return {"examples/scores": hidden}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        scores = outputs[0]["examples/scores"].tolist()
        return {"label": scores[0], "scores": scores}

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        scores = super().serve(model, batch)["scores"]
        return {"label": scores[:, 0], "scores": scores}

    def exported_config(self) -> dict[str, Any]:
        # Without a problem type, a pipeline of transformers would apply a sigmoid to the score.
        exported: dict[str, Any] = Labels.new(["reward"]).config() | {"problem_type": "regression"}
        return exported if self.pad_id is None else exported | {"pad_token_id": self.pad_id}

    def exported_notes(self) -> dict[str, Any]:
        return self.format.exported_notes() | {"head": _HEAD}
