"""Sentence embeddings, with InfoNCE or CoSENT. GradCache lets the negatives span the whole step.

Each text is an example. It fills one row of the step's embeddings: its vector, a 1 to show that it is
no padding, and then its pair's score or, for an anchor, the mask of its false negatives.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import split_before

from trainer.config import Config
from trainer.data.examples import Examples
from trainer.data.formats import rows
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_transformers.modules import SentenceModules
from trainer.hub.sentence_transformers.prompts import choose_prompt
from trainer.labels.merging import check_alike, merge_scans
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.storage.checksums import file_digest
from trainer.tasks.base import Losses, Outputs, Scores, settings_property
from trainer.tasks.embedding import false_negatives, losses, score_columns, scores
from trainer.tasks.embedding.data import Document, TextGroup, column_to_embed, read_documents, text_groups
from trainer.tasks.embedding.sentence_task import SentenceTask
from trainer.tasks.embedding.settings import EmbeddingSettings
from trainer.tasks.parts import Batching, Exporting, GradCache
from trainer.tokenization import preview

# Only a training step has these two.
_ROW = "examples/place"  # The text's row among the step's embeddings.
_TARGETS = "examples/targets"  # The end of that row: the score or the mask.
_ROLES = ("anchor", "positive", "negative")
_RECALL_AT = (1, 10, 100)
_COPIES_OF_THE_LOGITS = 4  # with their mask, softmax and gradient


class Embedding(SentenceTask, Batching, GradCache, Exporting):
    name = "embedding"
    pipeline_tag = "sentence-similarity"
    examples_per_record = 2
    searches_corpus = True
    is_scored = False  # whether the pairs have scores, for CoSENT
    options = settings_property(EmbeddingSettings)

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        if self.encoder.spec.decoder is not None:
            raise UserError(f"{source.name} has an encoder and a decoder. To embed, use a model with one.")
        if self.modules.similarity not in losses.SIMILARITIES:
            raise UserError(
                f"{source.name} has similarity_fn_name={self.modules.similarity!r}, which is not supported. "
                f"Set Embedding.similarity to one of {', '.join(losses.SIMILARITIES)}."
            )
        # Similarities of unit vectors lie in [-1, 1], which is too narrow for logits unless scaled.
        is_bounded = self.modules.similarity == "cosine" or self.modules.is_normalised
        self.scale = self.options.scale or (20.0 if is_bounded else 1.0)
        self._known_positives: dict[int, set[int]] = {}
        width = self.modules.vector_width(self.encoder.spec.body.block.hidden_size)
        if max(self.options.dimensions or [0]) > width:
            raise UserError(
                f"Embedding.dimensions is {self.options.dimensions}, but the vectors of {source.name} have "
                f"only {width} features."
            )

    def choose_modules(self, stored: SentenceModules) -> SentenceModules:
        return dataclasses.replace(stored, similarity=self.options.similarity or stored.similarity)

    def scan(self, split: Split) -> Any:
        most = 0
        seen_scores: set[float | None] = set()
        positives = false_negatives.PositiveScan()
        for group in self._read_groups(split):
            most = max(most, len(group.texts))
            if len(seen_scores) < 2:
                seen_scores.add(group.score)
            if group.score is None:
                positives.add(group.texts)
        return {
            "texts": most,
            "scored": None not in seen_scores,
            "varied": len(seen_scores) > 1,
            "positives": positives.list_pairs(),
        }

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        check_alike({path: "scores" if scan["scored"] else "no scores" for path, scan in scans.items()})
        return merge_scans(scans) | {
            "texts": max(scan["texts"] for scan in scans.values()),
            "positives": [pair for scan in scans.values() for pair in scan["positives"]],
        }

    def setup(self, scan: Any, training: bool) -> None:
        if training:
            # sentence-transformers would apply an exported chat template, but training uses none.
            self.encoder.tokenizer.chat_template = None
        if not (scan and scan["texts"]):
            return
        self.examples_per_record = scan["texts"]
        self.is_scored = scan["scored"]
        self._known_positives = false_negatives.group_positives(scan["positives"])
        if self.is_scored and self.config.data.corpus and (not training or self.config.data.eval_share):
            raise UserError(
                "Data.corpus needs anchors and positives, but the evaluation data has scored pairs."
            )
        if training and self.is_scored and not scan["varied"]:
            raise UserError(
                f"All pairs of {self.config.data.train} have the same score, so there is no order to learn. "
                f'{score_columns.UNSCORED} Then name the texts "anchor" and "positive".'
            )
        if training and self.config.training.batch_size == 1 and self.examples_per_record == 2:
            raise UserError("Training.batch_size is 1, so a pair has nothing to be compared with. Raise it.")

    def head(self) -> HeadRequest:
        return HeadRequest("bare", after_pooling=self.modules.layers)

    def encoding_settings(self) -> dict[str, Any]:
        return super().encoding_settings() | dataclasses.asdict(self.options)

    def checkpoint_settings(self) -> dict[str, Any]:
        """What the files of sentence-transformers decide, which the checkpoint's fingerprint leaves out."""
        modules = self.modules
        return {
            "pooling": modules.poolings,
            "include_prompt": modules.pools_prompt,
            "modules": [dataclasses.asdict(layer) for layer in modules.layers.values()],
            "module weights": [file_digest(file) for file in modules.weight_files.values()],
            "truncate_dim": modules.kept_dimensions,
            "do_lower_case": modules.lower_case,
            "prompts": {name: prompt for name, prompt in modules.prompts.items() if prompt},
            "default prompt": self.default_prompt,
            "similarity": modules.similarity,
        }

    # Reading and encoding.

    def _read_groups(self, split: Split) -> Iterator[TextGroup]:
        return text_groups(split, self.config.data, self.options.higher_is_closer)

    def read(self, split: Split) -> Iterator[Any]:
        data = self.config.data
        if split.is_corpus:
            return read_documents(split, data)
        if split.labelled:
            return self._read_groups(split)
        if split.path == data.eval and not data.predict:  # An export is checked on the evaluation anchors.
            groups = self._read_groups(split)
            return (rows.TextRow(self.served_prefix + each.texts[0], None, each.where) for each in groups)
        column = column_to_embed(split, data)
        data = dataclasses.replace(data, prefix=self.served_prefix, text_column=column, pair_column=None)
        return rows.read_texts(split, data)

    def text_of(self, record: Any) -> str:
        """The anchor, so that a question is never both trained on and held out, whatever its partners."""
        return record.texts[0] if isinstance(record, TextGroup) else record.text

    def choose_prompts(self, is_symmetric: bool) -> tuple[str, str]:
        """Returns the prompt for an anchor, and the prompt for the other texts."""
        if is_symmetric and self.options.query_prompt is None and self.options.document_prompt is None:
            return self.default_prompt, self.default_prompt
        return choose_prompt(self.modules.prompts, "query"), choose_prompt(self.modules.prompts, "document")

    def encode(self, records: list[Any], split: Split) -> Examples:
        if not split.labelled:
            return Examples.of(self.encoder.encode_rows(records, split))
        if split.is_corpus:
            records = [TextGroup(["", each.text], None, "") for each in records]
        elif split.name == "eval" and self.config.data.corpus and records[0].score is not None:
            raise UserError(f"Data.corpus needs anchors and positives, but {split.path} has scored pairs.")
        first = int(split.is_corpus)  # A document is encoded as a positive that has no anchor.
        members = [
            (index, role) for index, group in enumerate(records) for role in range(first, len(group.texts))
        ]
        sides = self.choose_prompts(records[0].is_symmetric)
        prompts = [sides[role > 0] for _, role in members]
        texts = [records[index].texts[role] for index, role in members]
        prompted = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
        columns, cut = self.encoder.framed(prompted)
        split.remarks[f"texts {rows.CUT}"] += cut
        unpooled = {prompt: self.count_unpooled(prompt) for prompt in sides}
        columns["examples/unpooled"] = [unpooled[prompt] for prompt in prompts]
        columns["examples/record"], columns["examples/role"] = zip(*members, strict=True)
        if records[0].score is not None:
            columns["examples/score"] = [records[index].score for index, _ in members]
        else:
            columns |= false_negatives.encode_digests(texts)
        return Examples.of(columns)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        text = preview.plain(self.encoder, example["tokens/ids"])
        if "examples/role" not in example:
            return text
        role = min(int(example["examples/role"]), len(_ROLES) - 1)
        if "examples/score" not in example:
            return f"{_ROLES[role]}: {text}"
        score = float(example["examples/score"])
        return preview.labelled(self.encoder, example["tokens/ids"], score) if role else text

    def describe_labels(self) -> str:
        in_batch = "each anchor picks its positive from the whole step"
        loss = "scored pairs, with CoSENT" if self.is_scored else in_batch
        sizes = f"; Matryoshka sizes {self.options.dimensions}" if self.options.dimensions else ""
        modules = self.modules
        steps = [f"{' + '.join(modules.poolings)} pooling", *(each.kind for each in modules.layers.values())]
        return f"{loss}; {', '.join(steps)}; {modules.similarity} similarity{sizes}"

    # The loss.

    @property
    def _max_candidates(self) -> int:
        """The most positives and negatives that a step can have."""
        return self.config.training.batch_size * (self.examples_per_record - 1)

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if split.name != "train":
            return examples
        roles = examples["examples/role"]
        records = np.cumsum(roles == 0) - 1
        if self.is_scored:
            targets = examples["examples/score"][:, None]
        else:
            targets = self._find_false_negatives(examples)[records]
        return examples.updated({_ROW: records * self.examples_per_record + roles, _TARGETS: targets})

    def _find_false_negatives(self, examples: Examples) -> np.ndarray:
        """Each record's false negatives, packed."""
        groups = split_before(examples.one_by_one(), lambda example: example["examples/role"] == 0)
        records = [list(map(false_negatives.find_keys, group)) for group in groups]
        marks = false_negatives.mark_false_negatives(records, self.examples_per_record, self._known_positives)
        return false_negatives.pack_marks(marks, self._max_candidates)

    def weights(self, examples: Examples) -> dict[str, float]:
        if _ROW not in examples.fields:
            return {}  # In evaluation, `score` computes the loss once it has all the vectors.
        return {"loss": 1 if self.is_scored else int(np.sum(examples["examples/role"] == 0))}

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        return self.pool(model, model(batch=batch, noise=noise), batch, noise)

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        return {}

    @property
    def _target_columns(self) -> int:
        return 1 if self.is_scored else false_negatives.count_words(self._max_candidates)

    def embeddings_shape(self, hidden_size: int) -> tuple[int, ...]:
        columns = self.modules.vector_width(hidden_size) + 1 + self._target_columns
        return self.config.training.batch_size, self.examples_per_record, columns

    def step_embeddings(self, hidden: Any, batch: Batch) -> tf.Tensor:
        real = batch.example_mask
        entries = tf.concat([hidden, real[:, None], batch[_TARGETS]], -1)
        records, texts, _ = self.embeddings_shape(0)
        indices = tf.where(real > 0, batch[_ROW], -1)
        embeddings = tf.math.unsorted_segment_sum(entries, indices, records * texts)
        return tf.reshape(embeddings, [records, texts, entries.shape[-1]])

    def contrastive_losses(self, embeddings: tf.Tensor) -> Losses:
        size = embeddings.shape[-1] - 1 - self._target_columns
        vectors = embeddings[..., :size]
        present = embeddings[..., size] > 0
        targets = embeddings[:, 0, size + 1 :]
        similarity = self.modules.similarity
        loss = losses.cosent_loss if self.is_scored else losses.info_nce_loss
        targets = (
            targets[:, 0] if self.is_scored else false_negatives.unpack_marks(targets, self._max_candidates)
        )
        arguments = (vectors, present, targets, similarity, self.scale)
        return {"loss": losses.matryoshka_loss(loss, self.options.dimensions, *arguments)}

    def contrastive_bytes(self, hidden_size: int) -> int:
        records, texts, columns = self.embeddings_shape(hidden_size)
        # No matrix product gives Manhattan distances, so each logit has a whole vector of differences.
        values_a_logit = columns if self.modules.similarity == "manhattan" and not self.is_scored else 1
        copies = _COPIES_OF_THE_LOGITS * len(self.options.dimensions or [None])
        return 4 * copies * records * (texts * columns + self._max_candidates * values_a_logit)

    # Predictions, scores and the export.

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        # As in sentence-transformers, the loss is that of the whole vectors.
        return {"examples/embedding": hidden if split.labelled else hidden[:, : self.modules.kept_dimensions]}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        return {"embedding": outputs[0]["examples/embedding"].tolist()}

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        groups = []
        vectors = []
        keys = []
        corpus = []
        for record, outputs in results:
            own = np.stack([output["examples/embedding"] for output in outputs])
            if isinstance(record, Document):
                corpus.append(
                    scores.EmbeddedDocument(record.text, own[0], false_negatives.find_keys(outputs[0]))
                )
                continue
            groups.append(record)
            vectors.append(own)
            keys.append(list(map(false_negatives.find_keys, outputs)) if record.score is None else [])
        similarity = self.modules.similarity
        sizes = self.options.dimensions
        recall_at = self.options.recall_at or (_RECALL_AT if corpus else ())

        def rank(size: int | None) -> Scores:
            kept = [own[:, :size] for own in vectors]
            if groups[0].score is not None:
                return scores.pair_scores(groups, kept, similarity)
            further = [each._replace(vector=each.vector[:size]) for each in corpus]
            return scores.retrieval_scores(groups, kept, keys, similarity, further, recall_at)

        batch_size = self.config.training.batch_size
        with tf.device("/device:CPU:0"):
            loss = losses.average_loss(groups, vectors, keys, batch_size, similarity, self.scale, sizes)
            ranking = rank(self.modules.kept_dimensions)
            metrics = {"loss": loss} | ranking.metrics
            for size in sorted(set(sizes or ()) - {self.modules.kept_dimensions or vectors[0].shape[1]}):
                metrics |= {f"{name}_dim_{size}": value for name, value in rank(size).metrics.items()}
        return dataclasses.replace(ranking, metrics=metrics)

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text",)

    def exported_files(self) -> dict[str, Any]:
        return self.modules.files(self.encoder.spec.body.block.hidden_size)

    def exported_notes(self) -> dict[str, Any]:
        # The prefix is among the exported prompts, where sentence-transformers may change it.
        return {"prefix": ""}
