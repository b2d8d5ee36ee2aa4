"""Three tasks as they train with a teacher: (1 - weight) x their loss + weight x temperature² x KL.

A teacher's few logits for labels are scored once and cached. Those over a vocabulary would fill a disk, so
such a teacher runs in each step.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Model
from trainer.data.examples import Examples
from trainer.data.formats import rows
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.labels.vocabulary import Labels
from trainer.layers import vocabulary_loss
from trainer.layers.dropout import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Task
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.classification.problems import MultiLabel, Regression
from trainer.tasks.classification.task import Classification
from trainer.tasks.distillation import labels as teachers_labels
from trainer.tasks.frozen_model import check_same_tokens
from trainer.tasks.tagging.data import TagSurvey
from trainer.tasks.tagging.task import Tagging

_TAUGHT = "examples/taught"  # marks a training step. Evaluation reports the task's own loss.
_PARAMETER = "Distillation.teacher"


class Distilled(Task):
    """Comes before the task itself among a class's parents."""

    guide: Any  # that task, as the teacher does it

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        """KL(teacher, student) at the temperature, summed over the micro-batch."""
        raise NotImplementedError

    def compared(self, examples: Examples) -> float:
        """How many distributions that sum runs over."""
        return super().weights(examples)["loss"]

    def guide_model(self, training: bool) -> Model:
        options = self.config.distillation
        return Model(name=options.teacher, revision=options.teacher_revision)

    def is_guided(self, split: Split) -> bool:
        return split.name == "train"

    def needs_labels(self, split_name: str) -> bool:
        learns_labels = self.config.distillation.weight < 1 or self.guide_runs_each_step
        return learns_labels or split_name != "train" or bool(self.config.data.eval_share)

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        examples = super().augment(examples, split, epoch)
        return examples.updated({_TAUGHT: np.ones(len(examples))}) if split.name == "train" else examples

    def weights(self, examples: Examples) -> dict[str, float]:
        if _TAUGHT not in examples.fields:
            return super().weights(examples)
        settings = self.config.distillation
        weights = {}
        if settings.weight < 1:
            weights["task"] = super().weights(examples)["loss"] / (1 - settings.weight)
        if settings.weight > 0:
            weights["distillation"] = self.compared(examples) / (settings.weight * settings.temperature**2)
        return weights

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: Noise) -> dict[str, tf.Tensor]:
        if _TAUGHT not in batch:
            return super().losses(model, hidden, batch, noise)
        losses = {}
        if "factors/task" in batch:
            own = {**batch, "factors/loss": batch["factors/task"]}
            losses["task"] = super().losses(model, hidden, own, noise)["loss"]
        if "factors/distillation" in batch:
            losses["distillation"] = self.divergence(model, hidden, batch)
        return losses

    def _between(self, teacher: tf.Tensor, student: tf.Tensor) -> tf.Tensor:
        """The divergence along the last axis of two sets of logits."""
        wanted, own = (
            tf.nn.log_softmax(each / self.config.distillation.temperature) for each in (teacher, student)
        )
        return tf.reduce_sum(tf.exp(wanted) * (wanted - own), -1)


class DistilledClassification(Distilled, Classification):
    def survey(self, split: Split) -> Any:
        if split.labelled:
            return super().survey(split)
        _, columns = self._open(split)
        return {"pairs": columns.pair is not None}

    def settle(self, survey: Any, training: bool) -> None:
        taught = self.guide.problem
        teacher = f"{self.guide.source.name} ({_PARAMETER})"
        if isinstance(taught, Regression):
            raise UserError(f"{teacher} predicts a number, not classes. Train on its predictions instead.")
        if survey and self.needs_labels("train"):
            if not survey["class_names"]:
                survey = survey | {"counts": teachers_labels.with_unseen(survey["counts"], taught.labels)}
            super().settle(survey, training)
        else:
            labels = teachers_labels.taken_over(self, taught.labels)
            self.train_as(type(taught)(labels), (survey or {}).get("pairs"))
        if self.problem.name != taught.name:
            raise UserError(
                f"The data's problem is {self.problem.name}, but that of {teacher} is {taught.name}."
            )
        if None not in (self.pairs, self.guide.pairs) and self.pairs != self.guide.pairs:
            taken = "pairs of texts" if self.guide.pairs else "one text"
            raise UserError(f"{teacher} takes {taken}, unlike the training file. Check Data.pair_column.")
        self.teachers_rows = teachers_labels.rows_in_teacher(
            self, self.problem.labels, self.guide, taught.labels
        )

    @property
    def _teachers_length(self) -> int:
        return min(
            self.guide.encoder.max_length, self.config.data.max_length or self.guide.encoder.max_length
        )

    def settings(self) -> dict[str, Any]:
        guide = self.guide
        reading = [
            guide.source.tokenizer_digest,
            self._teachers_length,
            guide.config.data.prefix,
            guide.encoder.has_segments,
        ]
        return super().settings() | {"teacher": reading}

    def _for_teacher(self, record: rows.TextRow) -> Any:
        first, *pair = [record.text] if isinstance(record.text, str) else record.text
        first = self.guide.config.data.prefix + first.removeprefix(self.config.data.prefix)
        return (first, *pair) if pair else first

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        examples = super().encode(records, split)
        if split.name != "train":
            return examples
        columns, _ = self.guide.encoder.framed(list(map(self._for_teacher, records)), self._teachers_length)
        teachers = Examples.of(
            {name.replace("tokens/", "guide/"): column for name, column in columns.items()}
        )
        return Examples(examples.fields | teachers.fields, examples.lengths | teachers.lengths)

    def guide_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        return {
            "examples/teacher": tf.gather(
                self.guide.forward(model, batch, Noise()), self.teachers_rows, axis=1
            )
        }

    def compared(self, examples: Examples) -> float:
        return len(examples)  # whatever the class weights

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        logits = [batch["examples/teacher"], hidden]
        if isinstance(self.problem, MultiLabel):  # each label is a choice of two
            each = tf.reduce_mean(self._between(*(tf.stack([one, 0 * one], -1) for one in logits)), -1)
        else:
            each = self._between(*logits)
        return tf.reduce_sum(each * batch["examples/real"])


class DistilledTagging(Distilled, Tagging):
    def _labels_to_train(self, survey: TagSurvey) -> Labels:
        if not survey.counts:
            return teachers_labels.taken_over(self, self.guide.labels)
        return super()._labels_to_train(
            replace(survey, counts=teachers_labels.with_unseen(survey.counts, self.guide.labels))
        )

    def settle(self, survey: Any, training: bool) -> None:
        super().settle(survey, training)
        check_same_tokens(self, self.guide, _PARAMETER)
        if self.encoder.frame != self.guide.encoder.frame:
            raise UserError(
                f"{self.guide.source.name} ({_PARAMETER}) puts other special tokens round a text than "
                f"{self.source.name}. Choose two models with the same tokenizer."
            )
        self.teachers_rows = teachers_labels.rows_in_teacher(self, self.labels, self.guide, self.guide.labels)

    def guide_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        return {
            "tokens/teacher": tf.gather(self.guide.forward(model, batch, Noise()), self.teachers_rows, axis=1)
        }

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        teacher = tf.reshape(batch["tokens/teacher"], [-1, len(self.teachers_rows)])
        is_tagged = (batch["tokens/examples"] >= 0) & (batch["tokens/labels"] >= 0)
        return tf.reduce_sum(tf.where(tf.reshape(is_tagged, [-1]), self._between(teacher, hidden), 0.0))


class DistilledCausalLM(Distilled, CausalLM):
    guide_runs_each_step = True

    def settle(self, survey: Any, training: bool) -> None:
        super().settle(survey, training)
        check_same_tokens(self, self.guide, _PARAMETER)
        # Tables are padded past the tokenizer's end, and one model's may be padded further.
        own = self.encoder.spec.body.vocabulary
        teachers = self.guide.encoder.spec.body.vocabulary
        if teachers != own and len(self.encoder.tokenizer) > min(teachers, own):
            raise UserError(
                f"{self.guide.source.name} ({_PARAMETER}) scores a vocabulary of {teachers:,} tokens, and "
                f"{self.source.name} one of {own:,}. Choose two models that agree."
            )

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        teacher: Any = model.teacher
        own = model.heads["language"].scoring(self.picked(hidden, batch))
        wanted = teacher.heads["language"].scoring(self.picked(teacher(batch=batch, noise=Noise()), batch))
        return vocabulary_loss.summed_divergence(
            own,
            wanted,
            batch["picks/labels"],
            self.config.distillation.temperature,
            batch["factors/distillation"],
        )


DISTILLED: dict[str, type[Task]] = {
    task.name: task for task in (DistilledClassification, DistilledTagging, DistilledCausalLM)
}
