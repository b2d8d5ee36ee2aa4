"""Classification of texts and pairs: one label, several labels, or a number."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks import label_choice, pooling, preview, rows
from trainer.tasks.base import Outputs, Scores, Task
from trainer.tasks.class_names import NO_LABEL, Translation
from trainer.tasks.columns import Columns, Needs, choose_columns
from trainer.tasks.label_cells import labels_in
from trainer.tasks.label_survey import Survey, survey_labels
from trainer.tasks.labels import Labels, describe_counts, trained_labels
from trainer.tasks.metrics import Worst
from trainer.tasks.problems import PROBLEMS, MultiLabel, Regression, SingleLabel
from trainer.tasks.split import Split
from trainer.tasks.surveys import added, by_class_name, check_alike, check_labels_alike


class Classification(Task):
    name = "classification"
    problem: SingleLabel
    pairs: bool | None = None  # whether the model takes pairs; None when a checkpoint does not say
    pad_id: int | None = None
    counts: dict[str, int] = {}  # of training rows, by label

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

    def survey(self, split: Split) -> Any:
        if split.name != "train":
            return None  # the checkpoint's labels count
        table, columns = self._open(split)
        return dataclasses.asdict(survey_labels(table, columns, self.config.classification))

    def merged_survey(self, surveys: dict[str, Any]) -> Any:
        check_alike(
            {path: "pairs of texts" if survey["pairs"] else "one text" for path, survey in surveys.items()}
        )
        if not self.needs_labels("train"):
            return added(surveys)
        if len({str(survey["class_names"]) for survey in surveys.values()}) > 1:
            surveys = {
                path: by_class_name(survey, label_choice.usable_names(self, survey["class_names"]), path)
                for path, survey in surveys.items()
            }
        check_labels_alike(surveys)
        return added(surveys)

    def settle(self, survey: Any, training: bool) -> None:
        wanted = self.config.classification.problem
        if not training:
            stored = label_choice.stored_problem(self) if wanted == "auto" else PROBLEMS[wanted]
            self.problem = stored(trained_labels(self.source, self.name))
            self.pairs = self.source.notes.get("pairs")
            self.pad_id = pooling.settle_pad_id(self, training=False)
            self.class_weights = np.ones(len(self.problem.labels.names), np.float32)
            return
        found = Survey(**survey or {})
        label_choice.question_labels(self, found)
        kind = label_choice.guess_problem(self, found) if wanted == "auto" else PROBLEMS[wanted]
        if kind is Regression:
            kept = Labels.stored(self.source, self.name)
            labels = kept if kept and len(kept.names) == 1 else Labels.new([found.column])
        else:
            fewest = 1 if kind is MultiLabel else 2
            labels, self.counts = label_choice.classes_to_train(self, found, fewest)
        self.train_as(kind(labels), found.pairs)
        self.class_weights = label_choice.class_weights(self, self.problem, self.counts, found.rows)

    def train_as(self, problem: SingleLabel, pairs: bool | None) -> None:
        self.problem = problem
        self.pairs = pairs
        self.pad_id = pooling.settle_pad_id(self, training=True)
        self.new_output = not problem.labels.from_checkpoint
        self.kept_rows = problem.labels.kept_rows
        self.class_weights = np.ones(len(problem.labels.names), np.float32)

    def head(self) -> HeadRequest:
        return HeadRequest(self.name, len(self.problem.labels.names))

    def settings(self) -> dict[str, Any]:
        return {
            "problem": self.problem.name,
            "labels": self.problem.labels.ids,
            "pairs": self.pairs,
            "class_names": self.config.classification.class_names,
        }

    def classes(self) -> list[str] | None:
        return None if isinstance(self.problem, Regression) else self.problem.labels.names

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        table, columns = self._open(split)
        stored_names = table.class_names.get(columns.labels[0]) if len(columns.labels) == 1 else None
        marks_no_label = bool(stored_names)
        translation = None
        names = label_choice.usable_names(self, stored_names)
        if names and not isinstance(self.problem, Regression):
            translation = Translation(names, self.problem.labels)
        for row in rows.rows_of(table, split, columns.describe(table), columns.used):
            text = rows.text_in(row, columns, self.config.data.prefix)
            if not split.labelled:
                yield rows.TextRow(text, None, row.where)
                continue
            given = labels_in(row, table, columns, self.config.classification)
            if marks_no_label and given in (NO_LABEL, [NO_LABEL]):
                self._skip(f"{row.where} has -1, which in a ClassLabel column means no label.", split)
                continue
            if marks_no_label and isinstance(given, list):
                given = [label for label in given if label != NO_LABEL]
            if translation:
                given = translation.labels_of(given, row.where)
            target = self._target(given, row, columns)
            if target is None:
                self._skip(f"{row.where} has no label.", split)
            else:
                yield rows.TextRow(text, target, row.where)

    def _skip(self, reason: str, split: Split) -> None:
        if not self.config.data.skip_unlabelled:
            raise UserError(f"{reason} Fill it in, or set Data.skip_unlabelled=True.")
        split.remarks["skipped: no label"] += 1

    def _target(self, given: str | list[str] | None, row: readers.Row, columns: Columns) -> Any:
        if isinstance(self.problem, MultiLabel):
            return given if isinstance(given, list) else list(filter(None, [given]))
        if isinstance(given, list):
            if len(given) > 1:
                raise UserError(
                    f"{row.where} has {len(given)} labels, but the problem is {self.problem.name}."
                )
            return next(iter(given), None)
        is_number = isinstance(self.problem, Regression) and given is not None
        return readers.number_of(row, columns.labels[0]) if is_number else given

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        columns = rows.framed(self.encoder, records, split)
        split.remarks["with an empty text"] += sum(
            not rows.shown(record.text).strip(" |") for record in records
        )
        if split.labelled:
            columns["examples/labels"] = [
                self.problem.target(record.target, record.where) for record in records
            ]
        return Examples.of(columns)

    def text_of(self, record: rows.TextRow) -> str:
        return rows.shown(record.text)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        if "examples/labels" not in example:
            return preview.plain(self.encoder, example["tokens/ids"])
        return preview.labelled(
            self.encoder, example["tokens/ids"], self.problem.named(example["examples/labels"])
        )

    def strata(self, column: Any) -> np.ndarray | None:
        return column("examples/labels") if type(self.problem) is SingleLabel else None

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        weighted = split.name == "train" and split.labelled and type(self.problem) is SingleLabel
        weights = self.class_weights[examples["examples/labels"]] if weighted else np.ones(len(examples))
        return examples.updated({"examples/weights": weights})

    def weights(self, examples: Examples) -> dict[str, float]:
        return {"loss": float(examples["examples/weights"].sum(dtype=np.float64))}

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> tf.Tensor:
        head = model.heads["labels"]
        if model.spec.pools_last and self.pad_id is not None:
            batch = {**batch, "examples/last": pooling.last_before_padding(batch, self.pad_id)}
        if head.spec.mean_pooled:
            pooled = pooling.mean_of_tokens(model(batch=batch, noise=noise), batch)
        else:
            pooled = model(batch=batch, noise=noise, read=model.example_cells(batch))
        return head(pooled, noise=noise.over(batch["examples/index"]))

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: Noise) -> dict[str, tf.Tensor]:
        # Evaluation reports the plain loss, so that it compares across settings.
        shaping = (self.class_weights, self.config.classification.label_smoothing)
        each = self.problem.losses(
            hidden, batch["examples/labels"], *(shaping if noise.training else (1.0, 0.0))
        )
        return {"loss": tf.reduce_sum(each * batch["examples/real"])}

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        outputs = {"examples/scores": self.problem.scores(hidden)}
        if split.labelled:
            outputs["examples/loss"] = self.problem.losses(hidden, batch["examples/labels"], 1.0, 0.0)
        return outputs

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text", "pair") if self.pairs or self.config.data.pair_column is not None else ("text",)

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
        worst = Worst()
        named = self.problem.named
        for record, (output,) in results:
            true.append(output["examples/labels"])
            predicted.append(self.problem.decide(output["examples/scores"]))
            if np.any(true[-1] != predicted[-1]):
                worst.add(
                    output["examples/loss"], rows.shown(record.text), named(true[-1]), named(predicted[-1])
                )
        return Scores(self.problem.metrics(np.array(true), np.array(predicted)), worst.listed())

    def exported_config(self) -> dict[str, Any]:
        exported: dict[str, Any] = self.problem.labels.config() | {"problem_type": self.problem.stored_as}
        if self.pad_id is not None:
            exported["pad_token_id"] = self.pad_id
        return exported

    def exported_notes(self) -> dict[str, Any]:
        return {"head": self.name, "pairs": self.pairs}

    def describe_labels(self) -> str | None:
        if isinstance(self.problem, Regression):
            return "numbers (regression)"
        return describe_counts(self.counts) if self.counts else None
