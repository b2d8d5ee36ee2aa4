"""A tag for each word. A word's first piece carries it; a long sentence becomes several examples."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.labels import vocabulary
from trainer.labels.merging import check_labels_alike, merge_scans
from trainer.labels.vocabulary import Labels, describe_counts, trained_labels
from trainer.layers.dropout import DropoutRng
from trainer.metrics import entities
from trainer.metrics.classification import WorstMistakes
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Outputs, Scores, Task, by_row
from trainer.tasks.parts import Exporting, PretrainedHead, Serving, Setup
from trainer.tasks.tagging.data import NO_TAG, TagScan, locate_words, read_sentences, rename_tags, scan_tags
from trainer.tokenization import preview
from trainer.tokenization.tokenizer import TRUNCATED, expect_split_words


def _take_first_pieces(outputs: Outputs, field: str) -> np.ndarray:
    return np.concatenate([output[field][output["tokens/labels"] >= 0] for output in outputs])


class Tagging(Task, Setup, PretrainedHead, Exporting, Serving):
    name = "tagging"
    pipeline_tag = "token-classification"
    text_signature = "trainer.tasks.tagging.serving.TaggingSignature"

    def scan(self, split: Split) -> Any:
        return dataclasses.asdict(scan_tags(split, self.config.data))

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        check_labels_alike(scans)
        is_declared_alike = len({str(scan["names"]) for scan in scans.values()}) == 1
        return merge_scans(scans) | ({} if is_declared_alike else {"names": None})

    def setup(self, scan: Any, training: bool) -> None:
        found = TagScan(**scan or {})
        self.counts = found.counts
        self.labels = self._labels_to_train(found) if training else trained_labels(self.source, self.name)
        self.new_output = not self.labels.from_checkpoint
        self.kept_rows = self.labels.kept_rows
        expect_split_words(self.source)

    def _labels_to_train(self, scan: TagScan) -> Labels:
        if scan.a_word_a_row and self.config.data.text_column is None:
            raise UserError(
                f"Every sentence of {self.config.data.train} is one word, so no word is seen in its context. "
                "Give a row the lists of a sentence's words and tags, or save the file as CoNLL, with an "
                "empty line after each sentence. If single words are meant, set Data.text_column."
            )
        if scan.names:
            return vocabulary.named_labels_to_train(self.source, self.name, scan.names, self.schema)
        # Other tag sets, as for morphology or punctuation, may have tags that differ only in case or a dot.
        if entities.are_entities(list(scan.counts)):
            vocabulary.refuse_twins(self.source, self.name, scan.counts, self.schema)
        return vocabulary.labels_to_train(self.source, self.name, scan.counts or ["O"], self.schema)

    def head(self) -> HeadRequest:
        return HeadRequest(self.name, len(self.labels.names))

    def encoding_settings(self) -> dict[str, Any]:
        return {"labels": self.labels.ids}

    def classes(self) -> list[str]:
        return self.labels.names

    def read(self, split: Split) -> Iterator[readers.Sentence]:
        return rename_tags(read_sentences(split, self.config.data), self.labels)

    def _tokenize_words(self, records: list[readers.Sentence]) -> Iterator[list[list[int]]]:
        distinct = list(dict.fromkeys(word for record in records for word in record.words))
        pieces = dict(zip(distinct, self.encoder.ids(distinct), strict=True))
        for record in records:
            yield [pieces[word] for word in record.words]

    def _tag_ids(self, record: readers.Sentence) -> list[int]:
        if record.tags is None:
            return [0] * len(record.words)  # only marks the first pieces
        return [-1 if tag == NO_TAG else self.labels.id_of(tag, record.where) for tag in record.tags]

    def encode(self, records: list[readers.Sentence], split: Split) -> Examples:
        before, after = self.encoder.frame
        room = self.encoder.max_length - len(before) - len(after)
        columns: dict[str, list[Any]] = defaultdict(list)
        for index, (record, words) in enumerate(zip(records, self._tokenize_words(records), strict=True)):
            tags = self._tag_ids(record)
            windows: list[tuple[list[int], list[int]]] = [([], [])]
            for pieces, tag in zip(words, tags, strict=True):
                if not pieces:
                    continue
                pieces = pieces[:room]
                if len(windows[-1][0]) + len(pieces) > room:
                    windows.append(([], []))
                windows[-1][0].extend(pieces)
                windows[-1][1].extend([tag] + [-1] * (len(pieces) - 1))
            split.remarks["split to fit Data.max_length"] += len(windows) > 1
            split.remarks["with a word that has no token"] += not all(words)
            if split.name == "predict":
                columns[TRUNCATED] += [any(len(pieces) > room for pieces in words)] * len(windows)
            for ids, labels in windows:
                columns["tokens/ids"].append(before + ids + after or [self.encoder.end_id])
                columns["tokens/labels"].append([-1] * len(before) + labels + [-1] * len(after) or [-1])
                columns["examples/record"].append(index)
        return Examples.of(columns)

    def text_of(self, record: readers.Sentence) -> str:
        return " ".join(record.words)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        if not self.counts:  # The labels of a row to predict only mark the first pieces.
            return preview.plain(self.encoder, example["tokens/ids"])
        tags = [self.labels.names[tag] if tag >= 0 else None for tag in example["tokens/labels"]]
        return preview.tagged(self.encoder, example["tokens/ids"], tags)

    def weights(self, examples: Examples) -> dict[str, float]:
        return {"loss": int((examples["tokens/labels"] >= 0).sum())}

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        token_noise = noise.over(batch.segment_ids, batch.position_ids)
        return model.heads["labels"](model(batch=batch, noise=noise), noise=token_noise)

    def _token_losses(self, logits: tf.Tensor, batch: Batch) -> tf.Tensor:
        labels = tf.reshape(tf.where(batch.segment_ids >= 0, batch["tokens/labels"], -1), [-1])
        return -tf.reduce_sum(tf.one_hot(labels, logits.shape[-1]) * tf.nn.log_softmax(logits), -1)

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        return {"loss": tf.reduce_sum(self._token_losses(hidden, batch))}

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return {
            "tokens/tags": tf.argmax(hidden, -1, tf.int32),
            "tokens/score": tf.reduce_max(tf.nn.softmax(hidden), -1),
            "tokens/loss": self._token_losses(hidden, batch),
        }

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        logits = by_row(self.forward(model, batch, DropoutRng()), batch)
        return {"logits": logits, "tags": tf.gather(self.labels.names, tf.argmax(logits, -1))}

    def _tags(self, outputs: Outputs, field: str) -> list[str]:
        return [self.labels.names[index] for index in _take_first_pieces(outputs, field)]

    def _tagged_indices(self, record: readers.Sentence, count: int) -> list[int]:
        """The indices of the `count` words that the model tagged."""
        if count == len(record.words):
            return list(range(count))
        (words,) = self._tokenize_words([record])
        tags = self._tag_ids(record)
        return [index for index, pieces in enumerate(words) if pieces and tags[index] >= 0]

    @property
    def outside(self) -> str:
        """The tag of a word that has no token."""
        return "O" if "O" in self.labels.names else self.labels.names[0]

    @functools.cached_property
    def entity_tags(self) -> dict[str, str]:
        return entities.spell_as_entities(self.labels.names)

    def predict(self, record: readers.Sentence, outputs: Outputs) -> dict[str, Any]:
        found = self._tags(outputs, "tokens/tags")
        indices = self._tagged_indices(record, len(found))
        tags = [self.outside] * len(record.words)
        for index, tag in zip(indices, found, strict=True):
            tags[index] = tag
        scores = _take_first_pieces(outputs, "tokens/score")
        spans = self._list_entities(record, indices, found, scores)
        return {"words": record.words, "tags": tags, "entities": spans}

    def _list_entities(
        self, record: readers.Sentence, indices: list[int], tags: list[str], scores: np.ndarray
    ) -> list[dict[str, Any]]:
        """`tags` and `scores` are for the words at `indices`. A word with no token does not end an entity."""
        text = self.text_of(record) if record.text is None else record.text
        starts = locate_words(record.words, text)
        listed = []
        for label, first, last in entities.extract_entities([self.entity_tags[tag] for tag in tags]):
            start = starts[indices[first]]
            end = starts[indices[last]] + len(record.words[indices[last]])
            score = float(scores[first : last + 1].mean())
            listed.append(
                {"text": text[start:end], "label": label, "start": start, "end": end, "score": score}
            )
        return sorted(listed, key=lambda entity: entity["start"])

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        counts = entities.make_counts(self.labels.names)
        worst = WorstMistakes()
        right = 0
        total = 0
        for record, outputs in results:
            true = self._tags(outputs, "tokens/labels")
            predicted = self._tags(outputs, "tokens/tags")
            counts.add(true, predicted)
            wrong = [index for index, tag in enumerate(true) if tag != predicted[index]]
            right += len(true) - len(wrong)
            total += len(true)
            if wrong:
                words = [record.words[index] for index in self._tagged_indices(record, len(true))]
                shown = (", ".join(f"{words[i]}: {tags[i]}" for i in wrong) for tags in (true, predicted))
                loss = sum(output["tokens/loss"].sum() for output in outputs)
                worst.add(loss, self.text_of(record), *shown)
        return Scores({"accuracy": right / max(1, total)} | counts.scores(), worst.to_list())

    def exported_config(self) -> dict[str, Any]:
        return self.labels.config()

    def exported_notes(self) -> dict[str, Any]:
        return {"head": self.name}

    def describe_labels(self) -> str | None:
        return describe_counts(self.counts) if self.counts else None
