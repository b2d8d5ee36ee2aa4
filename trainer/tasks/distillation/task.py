"""Knowledge distillation for three tasks: (1 - weight) x their loss + weight x temperature² x KL.

A classifier's or a tagger's logits are computed once and cached. Logits over a vocabulary would fill a disk,
so a language model teacher runs in each step.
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
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Task, settings_property
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.classification.problems import MultiLabel, Regression
from trainer.tasks.classification.task import Classification
from trainer.tasks.distillation import teacher_labels
from trainer.tasks.distillation.settings import DistillationSettings
from trainer.tasks.frozen_model import check_same_tokenizer
from trainer.tasks.parts import Batching, FrozenModel, Setup
from trainer.tasks.tagging.data import TagScan
from trainer.tasks.tagging.task import Tagging

_IS_TRAINING = "examples/taught"  # marks a training step. Evaluation reports the task's own loss.
_PARAMETER = "Distillation.teacher"


class Distilled(Task, Setup, Batching, FrozenModel):
    """Adds the distillation loss to a task. List it before that task among a class's parents."""

    enabled_by = frozen_parameter = _PARAMETER
    distillation = settings_property(DistillationSettings)

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        """KL(teacher, student) at the temperature, summed over the micro-batch."""
        raise NotImplementedError

    def count_distributions(self, examples: Examples) -> float:
        """The number of distributions that `divergence` sums over."""
        return super().weights(examples)["loss"]

    def frozen_model(self, training: bool) -> Model:
        return Model(name=self.distillation.teacher, revision=self.distillation.teacher_revision)

    def uses_frozen_model(self, split: Split) -> bool:
        return split.name == "train"

    def needs_labels(self, split_name: str) -> bool:
        learns_labels = self.distillation.weight < 1 or self.frozen_runs_each_step
        return learns_labels or split_name != "train" or bool(self.config.data.eval_share)

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        examples = super().collate(examples, split, epoch)
        return examples.updated({_IS_TRAINING: np.ones(len(examples))}) if split.name == "train" else examples

    def weights(self, examples: Examples) -> dict[str, float]:
        if _IS_TRAINING not in examples.fields:
            return super().weights(examples)
        weight = self.distillation.weight
        weights = {}
        if weight < 1:
            weights["task"] = super().weights(examples)["loss"] / (1 - weight)
        if weight > 0:
            scale = weight * self.distillation.temperature**2
            weights["distillation"] = self.count_distributions(examples) / scale
        return weights

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        if _IS_TRAINING not in batch:
            return super().losses(model, hidden, batch, noise)
        losses = {}
        if (weight := batch.loss_weight("task")) is not None:
            own = batch.with_loss_weights({"loss": weight})
            losses["task"] = super().losses(model, hidden, own, noise)["loss"]
        if batch.loss_weight("distillation") is not None:
            losses["distillation"] = self.divergence(model, hidden, batch)
        return losses

    def _kl_divergence(self, teacher: tf.Tensor, student: tf.Tensor) -> tf.Tensor:
        """The divergence along the last axis of two sets of logits."""
        wanted, own = (tf.nn.log_softmax(each / self.distillation.temperature) for each in (teacher, student))
        return tf.reduce_sum(tf.exp(wanted) * (wanted - own), -1)


class DistilledClassification(Distilled, Classification):
    def scan(self, split: Split) -> Any:
        if split.labelled:
            return super().scan(split)
        _, columns = self._open(split)
        return {"pairs": columns.pair is not None}

    def setup(self, scan: Any, training: bool) -> None:
        problem = self.frozen.problem
        teacher = f"{self.frozen.source.name} ({_PARAMETER})"
        if isinstance(problem, Regression):
            raise UserError(f"{teacher} predicts a number, not classes. Train on its predictions instead.")
        if scan and self.needs_labels("train"):
            if not scan["class_names"]:
                scan = scan | {"counts": teacher_labels.add_unseen_classes(scan["counts"], problem.labels)}
            super().setup(scan, training)
        else:
            labels = teacher_labels.adopt_labels(self, problem.labels)
            self.use_problem(type(problem)(labels), (scan or {}).get("pairs"), training=True)
        if self.problem.name != problem.name:
            raise UserError(
                f"The data's problem is {self.problem.name}, but that of {teacher} is {problem.name}."
            )
        if None not in (self.pairs, self.frozen.pairs) and self.pairs != self.frozen.pairs:
            taken = "pairs of texts" if self.frozen.pairs else "one text"
            raise UserError(f"{teacher} takes {taken}, unlike the training file. Check Data.pair_column.")
        self.teachers_rows = teacher_labels.rows_in_teacher(self.problem.labels, self.frozen, problem.labels)

    @property
    def _teachers_length(self) -> int:
        limit = self.frozen.encoder.max_length
        return min(limit, self.config.data.max_length or limit)

    def encoding_settings(self) -> dict[str, Any]:
        teacher = self.frozen
        reading = [
            teacher.source.tokenizer_digest,
            self._teachers_length,
            teacher.config.data.prefix,
            teacher.encoder.has_segments,
        ]
        return super().encoding_settings() | {"teacher": reading}

    def _for_teacher(self, record: rows.TextRow) -> Any:
        first, *pair = [record.text] if isinstance(record.text, str) else record.text
        first = self.frozen.config.data.prefix + first.removeprefix(self.config.data.prefix)
        return (first, *pair) if pair else first

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        examples = super().encode(records, split)
        if split.name != "train":
            return examples
        columns, _ = self.frozen.encoder.framed(list(map(self._for_teacher, records)), self._teachers_length)
        renamed = {name.replace("tokens/", "frozen/"): column for name, column in columns.items()}
        teachers = Examples.of(renamed)
        return Examples(examples.fields | teachers.fields, examples.lengths | teachers.lengths)

    def frozen_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        logits = self.frozen.forward(model, batch, DropoutRng())
        return {"examples/teacher": tf.gather(logits, self.teachers_rows, axis=1)}

    def count_distributions(self, examples: Examples) -> float:
        return len(examples)  # Class weights do not apply to this term.

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        logits = [batch["examples/teacher"], hidden]
        if isinstance(self.problem, MultiLabel):  # Each label is a distribution over yes and no.
            each = tf.reduce_mean(self._kl_divergence(*(tf.stack([one, 0 * one], -1) for one in logits)), -1)
        else:
            each = self._kl_divergence(*logits)
        return tf.reduce_sum(each * batch.example_mask)


class DistilledTagging(Distilled, Tagging):
    def _labels_to_train(self, scan: TagScan) -> Labels:
        if not scan.counts:
            return teacher_labels.adopt_labels(self, self.frozen.labels)
        counts = teacher_labels.add_unseen_classes(scan.counts, self.frozen.labels)
        return super()._labels_to_train(replace(scan, counts=counts))

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        check_same_tokenizer(self, self.frozen, _PARAMETER)
        if self.encoder.frame != self.frozen.encoder.frame:
            raise UserError(
                f"{self.frozen.source.name} ({_PARAMETER}) puts other special tokens round a text than "
                f"{self.source.name}. Choose two models with the same tokenizer."
            )
        self.teachers_rows = teacher_labels.rows_in_teacher(self.labels, self.frozen, self.frozen.labels)

    def frozen_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        logits = self.frozen.forward(model, batch, DropoutRng())
        return {"tokens/teacher": tf.gather(logits, self.teachers_rows, axis=1)}

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        teacher = tf.reshape(batch["tokens/teacher"], [-1, len(self.teachers_rows)])
        is_tagged = (batch.segment_ids >= 0) & (batch["tokens/labels"] >= 0)
        return tf.reduce_sum(tf.where(tf.reshape(is_tagged, [-1]), self._kl_divergence(teacher, hidden), 0.0))


class DistilledCausalLM(Distilled, CausalLM):
    frozen_runs_each_step = True

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        check_same_tokenizer(self, self.frozen, _PARAMETER)
        # An embedding table may be padded past the tokenizer's last id, by a different amount in each model.
        own = self.encoder.spec.body.vocabulary
        teachers = self.frozen.encoder.spec.body.vocabulary
        if teachers != own and len(self.encoder.tokenizer) > min(teachers, own):
            raise UserError(
                f"{self.frozen.source.name} ({_PARAMETER}) scores a vocabulary of {teachers:,} tokens, and "
                f"{self.source.name} one of {own:,}. Choose two models that agree."
            )

    def divergence(self, model: Transformer, hidden: Any, batch: Batch) -> tf.Tensor:
        teacher: Any = model.teacher
        own = model.heads["language"].scoring(self.gather_label_states(hidden, batch))
        states = self.gather_label_states(teacher(batch=batch, noise=DropoutRng()), batch)
        wanted = teacher.heads["language"].scoring(states)
        temperature = self.distillation.temperature
        weight = batch.loss_weight("distillation")
        return vocabulary_loss.summed_divergence(own, wanted, batch.label_ids, temperature, weight)
