"""Classification of texts and pairs: one label, several labels, a number, or a reranker's score."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.config.loading import shipped
from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.formats import rows
from trainer.data.formats.column_choice import Needs, choose_columns
from trainer.data.formats.columns import Columns
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_transformers import cross_encoder
from trainer.labels.merging import check_alike, check_labels_alike, count_by_class_name, merge_scans
from trainer.labels.scan import LabelScan, scan_labels
from trainer.labels.vocabulary import Labels, describe_counts, trained_labels
from trainer.layers.dropout import DropoutRng
from trainer.metrics.classification import WorstMistakes
from trainer.metrics.ranking import reranking_scores
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Outputs, Scores, Task, settings_property
from trainer.tasks.classification import label_choice
from trainer.tasks.classification.problems import PROBLEMS, Binary, MultiLabel, Regression, SingleLabel
from trainer.tasks.classification.sequence_head import choose_pad_id, sequence_logits
from trainer.tasks.classification.settings import ClassificationSettings
from trainer.tasks.classification.targets import LabelReader
from trainer.tasks.parts import Batching, Exporting, PretrainedHead, Serving, Setup
from trainer.tokenization import preview
from trainer.tokenization.tokenizer import Tokenizer


class Classification(Task, Setup, PretrainedHead, Batching, Exporting, Serving):
    name = "classification"
    pipeline_tag = "text-classification"
    problem: SingleLabel
    pairs: bool | None = None  # whether the model takes pairs; None when a checkpoint does not say
    pad_id: int | None = None
    counts: dict[str, int] = {}  # of training rows, by label
    options = settings_property(ClassificationSettings)

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        self.cross_encoder = cross_encoder.read_cross_encoder(source)
        if self.cross_encoder and (stated := self.cross_encoder.max_length) and not config.data.max_length:
            length = min(stated, self.encoder.spec.body.max_length or stated)
            self.encoder = Tokenizer(source, dataclasses.replace(config.data, max_length=length), length)
        if self.cross_encoder and not self.served_prefix:
            self.served_prefix = self.cross_encoder.prompt

    def _open(self, split: Split) -> tuple[readers.Table, Columns]:
        data = self.config.data
        table = readers.open_table(split.path, data)
        needs = Needs(
            data,
            label="required" if split.labelled else "optional",
            pair=self.pairs is not False,
            texts_settled=self.pairs is not None,
        )
        columns = choose_columns(table, split, needs)
        if self.pairs and columns.pair is None:
            raise UserError(f"The model takes pairs, but {split.path} has one text. Set Data.pair_column.")
        return table, columns

    def scan(self, split: Split) -> Any:
        if split.name != "train":
            return split.name  # Other files are read with the checkpoint's labels.
        return dataclasses.asdict(self._scan_labels(split))

    def _scan_labels(self, split: Split) -> LabelScan:
        table, columns = self._open(split)
        return scan_labels(table, columns, self.options.label_separator)

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        check_alike({path: "pairs of texts" if scan["pairs"] else "one text" for path, scan in scans.items()})
        if not self.needs_labels("train"):
            return merge_scans(scans)
        scans = {
            path: dataclasses.asdict(label_choice.drop_non_labels(self, LabelScan(**scan)))
            for path, scan in scans.items()
        }
        if len({str(scan["class_names"]) for scan in scans.values()}) > 1:
            scans = {
                path: count_by_class_name(scan, label_choice.usable_names(self, scan["class_names"]), path)
                for path, scan in scans.items()
            }
        check_labels_alike(scans)
        return merge_scans(scans)

    def _build_problem(self, kind: type[SingleLabel], labels: Labels) -> SingleLabel:
        if kind is not Binary:
            return kind(labels)
        stored = self.cross_encoder if labels.from_checkpoint else None
        return Binary(labels, label_choice.gives_logits(self, stored))

    def _use_trained_head(self, is_evaluated: bool) -> None:
        stored = self.cross_encoder
        if stored and stored.unsupported and "head" not in self.source.notes:
            raise UserError(
                f"{self.source.name} scores with {' and '.join(stored.unsupported)}, "
                "which is not supported. Train it here first, and it will score plain pairs."
            )
        labels = trained_labels(self.source, self.name)
        # A problem_type means that transformers trained this reranker further, perhaps on single texts.
        takes_pairs = stored and (stored.stored_files or not self.source.config.problem_type)
        self.pairs = self.source.notes.get("pairs", True if takes_pairs else None)
        wanted = self.options.problem
        kind = label_choice.stored_problem(self, self.cross_encoder) if wanted == "auto" else PROBLEMS[wanted]
        if issubclass(kind, Regression) and len(labels.names) > 1:
            raise UserError(
                f'Classification.problem is "{wanted}", but {self.source.name} has several classes. Unset it.'
            )
        if is_evaluated and wanted == "auto" and issubclass(kind, Regression):
            # One logit is evaluated with the loss that these labels would train it with.
            split = Split("eval", shipped(self.config.required("Data.eval")), schema=self.schema)
            found = label_choice.drop_non_labels(self, self._scan_labels(split))
            kind = Binary if label_choice.suits_reranker(self, found, self.cross_encoder) else Regression
        self.use_problem(self._build_problem(kind, labels), self.pairs, training=False)

    def setup(self, scan: Any, training: bool) -> None:
        if not training:
            self._use_trained_head(is_evaluated=scan == "eval")
            return
        found = label_choice.drop_non_labels(self, LabelScan(**scan or {}))
        label_choice.check_label_column(self, found)
        wanted = self.options.problem
        kind = PROBLEMS.get(wanted) or label_choice.guess_problem(self, found, self.cross_encoder)
        if issubclass(kind, Regression):
            kept = Labels.stored(self.source, self.name)
            labels = kept if kept and len(kept.names) == 1 else Labels.new([found.column])
            self.counts = label_choice.count_binary_targets(self, found) if kind is Binary else found.counts
        else:
            fewest = 1 if kind is MultiLabel else 2
            labels, self.counts = label_choice.classes_to_train(self, found, fewest)
        self.use_problem(self._build_problem(kind, labels), found.pairs, training=True)
        self.class_weights = label_choice.class_weights(self, self.problem, self.counts, found.rows)
        if self._exports_cross_encoder:
            self._prepare_exported_tokenizer()

    def _prepare_exported_tokenizer(self) -> None:
        """CrossEncoder cuts pairs at the tokenizer's stated length, and would apply its chat template."""
        self.source.tokenizer_digest  # noqa: B018  # Cache the digest before the tokenizer is changed.
        self.encoder.tokenizer.model_max_length = self.encoder.max_length
        self.encoder.tokenizer.chat_template = None

    def use_problem(self, problem: SingleLabel, pairs: bool | None, training: bool) -> None:
        self.problem = problem
        if isinstance(problem, MultiLabel):
            remembered = {} if training else self.source.notes.get("settings", {})
            given = self.options.threshold
            problem.threshold = remembered.get("Classification.threshold", 0.5) if given is None else given
        elif self.options.threshold is not None:
            raise UserError(
                f"Classification.threshold is for several labels, but this is {problem.name}. Unset it."
            )
        self.pairs = pairs
        self.pad_id = choose_pad_id(self, training)
        self.new_output = not problem.labels.from_checkpoint
        self.kept_rows = problem.labels.kept_rows
        self.class_weights = np.ones(len(problem.labels.names), np.float32)

    def head(self) -> HeadRequest:
        return HeadRequest(self.name, len(self.problem.labels.names))

    def encoding_settings(self) -> dict[str, Any]:
        return {
            "problem": self.problem.name,
            "labels": self.problem.labels.ids,
            "pairs": self.pairs,
            "prefix": self.served_prefix,
            "class_names": self.options.class_names,
        }

    def classes(self) -> list[str] | None:
        return None if isinstance(self.problem, Regression) else self.problem.labels.names

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        table, columns = self._open(split)
        reader = LabelReader(self, self.problem, table, columns, split)
        for row in rows.rows_with_roles(table, split, columns.by_role(table)):
            text = rows.text_in(row, columns, self.served_prefix)
            if not split.labelled:
                yield rows.TextRow(text, None, row.where)
            elif (target := reader.read_target(row)) is not None:
                yield rows.TextRow(text, target, row.where)

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        columns = self.encoder.encode_rows(records, split)
        split.remarks["with an empty text"] += sum(
            not rows.join_pair(row.text).strip(" |") for row in records
        )
        if split.labelled:
            columns["examples/labels"] = [self.problem.target(row.target, row.where) for row in records]
        return Examples.of(columns)

    def text_of(self, record: rows.TextRow) -> str:
        """A reranker's rows for one query stay together, since they are ranked together."""
        has_query = isinstance(self.problem, Binary) and not isinstance(record.text, str)
        return record.text[0] if has_query else rows.join_pair(record.text)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        if "examples/labels" not in example:
            return preview.plain(self.encoder, example["tokens/ids"])
        label = self.problem.named(example["examples/labels"])
        return preview.labelled(self.encoder, example["tokens/ids"], label)

    def strata(self, column: Any) -> np.ndarray | None:
        return column("examples/labels") if type(self.problem) is SingleLabel else None

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        weighted = split.name == "train" and split.labelled and type(self.problem) is SingleLabel
        weights = self.class_weights[examples["examples/labels"]] if weighted else np.ones(len(examples))
        return examples.updated({"examples/weights": weights})

    def weights(self, examples: Examples) -> dict[str, float]:
        return {"loss": float(examples["examples/weights"].sum(dtype=np.float64))}

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        return sequence_logits(model, batch, noise, self.pad_id)

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        # Evaluation reports the plain loss, so that it compares across settings.
        weights = self.class_weights if noise.training else 1.0
        smoothing = self.options.label_smoothing if noise.training else 0.0
        each = self.problem.losses(hidden, batch["examples/labels"], weights, smoothing)
        return {"loss": tf.reduce_sum(each * batch.example_mask)}

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        outputs = {"examples/scores": self.problem.scores(hidden)}
        if split.labelled:
            outputs["examples/loss"] = self.problem.losses(hidden, batch["examples/labels"], 1.0, 0.0)
        return outputs

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text", "pair") if self.pairs or self.config.data.pair_column is not None else ("text",)

    @property
    def takes_pairs(self) -> bool:
        return self.pairs is None or super().takes_pairs  # A checkpoint from elsewhere does not say.

    @property
    def serves_segments(self) -> bool:
        return self.encoder.has_segments and "pair" in self.text_inputs

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        scores = super().serve(model, batch)["scores"]
        return {"label": self.problem.served_label(scores), "scores": scores}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        scores = outputs[0]["examples/scores"]
        return {"label": self.problem.named(self.problem.decide(scores)), "scores": scores.tolist()}

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        true = []
        predicted = []
        found = []
        queries = []
        worst = WorstMistakes()
        named = self.problem.named
        for record, (output,) in results:
            true.append(output["examples/labels"])
            predicted.append(self.problem.decide(output["examples/scores"]))
            found.append(output["examples/scores"])
            queries.append(self.text_of(record))
            if np.any(true[-1] != predicted[-1]):
                loss = output["examples/loss"]
                worst.add(loss, rows.join_pair(record.text), named(true[-1]), named(predicted[-1]))
        metrics = self.problem.metrics(np.array(true), np.array(predicted))
        notes = []
        if isinstance(self.problem, Binary) and not isinstance(record.text, str):
            metrics |= reranking_scores(queries, np.array(true) > 0.5, np.array(predicted))
        if isinstance(self.problem, MultiLabel):
            notes = self.problem.advise_on_threshold(np.array(true), np.array(found))
        return Scores(metrics, worst.to_list(), notes=notes)

    def exported_config(self) -> dict[str, Any]:
        exported: dict[str, Any] = self.problem.labels.config() | {"problem_type": self.problem.stored_as}
        if self.pad_id is not None:
            exported["pad_token_id"] = self.pad_id
        if self._exports_cross_encoder:
            exported |= cross_encoder.describe_activation(self.source, self._activation)
        return exported

    @property
    def _exports_cross_encoder(self) -> bool:
        scores_pairs = self.pairs and isinstance(self.problem, Regression)
        return bool(self.cross_encoder or scores_pairs or isinstance(self.problem, Binary))

    @property
    def _activation(self) -> str:
        """The activation that makes sentence-transformers' CrossEncoder give the same scores."""
        has_sigmoid = isinstance(self.problem, Binary) and not self.problem.gives_logits
        return cross_encoder.SIGMOID if has_sigmoid else cross_encoder.IDENTITY

    def exported_files(self) -> dict[str, Any]:
        if not self.cross_encoder:
            return {}
        return self.cross_encoder.exported_files(self._activation, self.encoder.max_length)

    def exported_notes(self) -> dict[str, Any]:
        return {"head": self.name, "pairs": self.pairs}

    def describe_labels(self) -> str | None:
        if isinstance(self.problem, Binary):
            return "0 to 1 (one logit, binary cross-entropy)"
        if isinstance(self.problem, Regression):
            return "numbers (regression)"
        return describe_counts(self.counts) if self.counts else None
