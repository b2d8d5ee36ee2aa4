"""Direct preference optimisation (DPO): prefers the chosen reply more than a reference model does."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Model
from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.formats import fields
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.local_paths import make_alias, resolve_alias
from trainer.hub.pretrained import Pretrained
from trainer.layers import vocabulary_loss
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.storage.checksums import digest, file_digest
from trainer.tasks.base import MEASURE, Losses, settings_property
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.dpo.data import Pair
from trainer.tasks.dpo.pairs import CHOSEN_LENGTH, PairEncoder, refuse_only_identical_pairs, separate_texts
from trainer.tasks.dpo.settings import PreferenceSettings
from trainer.tasks.encoding import encode_records
from trainer.tasks.frozen_model import check_same_tokenizer
from trainer.tasks.language import Question
from trainer.tasks.parts import FrozenModel

logger = logging.getLogger("trainer")

_MARGIN = f"{MEASURE}reward_margin"
_ACCURACY = f"{MEASURE}reward_accuracy"
_MODEL_NAME_FIELDS = ("name", "revision", "adapter", "adapter_revision", "quantization")


def _digest_weights(source: Pretrained) -> str:
    adapter_files = sorted(source.adapter_files[1].glob("*.safetensors")) if source.adapter_files else []
    return digest([source.weight_digests, [file_digest(file) for file in adapter_files]])


class Preference(CausalLM, FrozenModel):
    name = "preference"
    frozen_parameter = "Preference.reference"
    frozen_is_reference = True
    texts_per_example = 2
    _reference_digest: str | None = None
    options = settings_property(PreferenceSettings)

    def head(self) -> HeadRequest:
        return HeadRequest(CausalLM.name)

    def disables_dropout(self) -> bool:
        """The reference runs without dropout, so dropout in the policy would add noise to the rewards."""
        return self.options.disable_dropout

    # The reference.

    def frozen_model(self, training: bool) -> Model:
        self.source.architecture(self.head())  # A missing head is reported for this model first.
        model = self.config.model
        if self.options.reference:
            revision = self.options.reference_revision
            return Model(name=self.options.reference, revision=revision, quantization=model.quantization)
        if training and model.random_weights:
            raise UserError(
                "With Model.random_weights there is no reference. Name one in Preference.reference."
            )
        if training:
            return Model(**{name: getattr(model, name) for name in _MODEL_NAME_FIELDS})
        if recorded := self.source.notes.get("reference"):
            # Model.adapter may name one that the export holds already, which is then not applied.
            export = self.source.adapter_files[0] if self.source.adapter_files else self.source.name
            name = resolve_alias(recorded["name"], export, "Preference.reference")
            adapter = resolve_alias(recorded["adapter"], export, "Preference.reference")
            others = {key: recorded.get(key) for key in ("revision", "adapter_revision", "quantization")}
            return Model(name=name, adapter=adapter, **others)
        if not model.adapter:
            logger.warning(
                "%s is its own reference, so every reward is 0. Name the model that it was tuned from in "
                "Preference.reference.",
                model.name,
            )
        return Model(name=model.name, revision=model.revision, quantization=model.quantization)

    def setup(self, scan: Any, training: bool) -> None:
        super().setup(scan, training)
        if training and self.config.model.lora_dropout and self.disables_dropout():
            logger.warning(
                "DPO trains without dropout, so Model.lora_dropout is not used. "
                "To use it, set Preference.disable_dropout=False."
            )
        if self.frozen:
            check_same_tokenizer(self, self.frozen, "Preference.reference")
            self._reference_digest = _digest_weights(self.frozen.source)
            if not training:
                self._refuse_changed_reference(self.frozen.source)

    def _refuse_changed_reference(self, reference: Pretrained) -> None:
        """Refuses a reference that has changed since training, unless the user names a different model."""
        recorded = self.source.notes.get("reference", {})
        named = self.options.reference
        is_recorded = not named or make_alias(named, {}) == recorded.get("name")
        if not (is_recorded and recorded.get("digest") and recorded.get("config") and reference.weight_files):
            return
        if recorded["digest"] != self._reference_digest:
            difference = "other weights"
        elif not reference.matches_config(recorded["config"], f"The reference of {self.source.name}"):
            difference = "another config"
        else:
            return
        raise UserError(
            f"The reference {reference.name} has {difference} than when this model was trained, so the "
            "rewards would be wrong. Set Preference.reference to a copy of that model as it was."
        )

    def uses_frozen_model(self, split: Split) -> bool:
        return split.labelled

    def frozen_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        """The reference scores each pair once, as with TRL's `precompute_ref_log_probs`."""
        return {"examples/reference": self._log_probs(model, self.forward(model, batch, DropoutRng()), batch)}

    def exported_notes(self) -> dict[str, Any]:
        model = self.frozen_model(training=True)
        reference = {name: getattr(model, name) for name in _MODEL_NAME_FIELDS}
        if self.frozen:
            reference |= {"digest": self._reference_digest, "config": self.frozen.source.record_config()}
            if not self.frozen.source.quantization:  # A merged export is not quantised again.
                reference["quantization"] = None
        return super().exported_notes() | {"reference": reference}

    # Reading. Prompts to answer are read as causal_lm reads them.

    @functools.cached_property
    def pairs(self) -> PairEncoder:
        return PairEncoder(self.format)

    def _scan_fields(self, table: readers.Table, split: Split) -> fields.Fields | None:
        return self.pairs.chosen_fields(table, split)

    def read(self, split: Split) -> Iterator[Any]:
        return self.pairs.read(split) if split.labelled else super().read(split)

    def text_of(self, record: Any) -> str:
        """Pairs are the same input if they have the same prompt, whatever their replies."""
        return super().text_of(record.prompt if isinstance(record, Pair) else record)

    def as_question(self, record: Any) -> Question | None:
        question = super().as_question(record.prompt)
        chosen = record.chosen.target
        expected = chosen if isinstance(chosen, str) else chosen.messages[-1]["content"]
        return question and question._replace(expected=expected)

    # Encoding.

    def encode_file(self, split: Split) -> Iterator[Examples]:
        yield from encode_records(self, split)  # There is no running text to cut into blocks.
        refuse_only_identical_pairs(split)

    def encode(self, records: list[Any], split: Split) -> Examples:
        if not split.labelled:
            return super().encode(records, split)
        return self.pairs.join(self.pairs.tokenize(records, split), split)

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        return self.pairs.describe(example) if CHOSEN_LENGTH in example else super().describe_example(example)

    # The loss.

    def weights(self, examples: Examples) -> dict[str, float]:
        return dict.fromkeys(("loss", _MARGIN, _ACCURACY), len(examples))

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> Any:
        return model(batch=separate_texts(batch), noise=noise) if batch.has_label_positions else None

    def _log_probs(self, model: Transformer, hidden: tf.Tensor, batch: Batch) -> tf.Tensor:
        """[examples, 2]: the log-probability of each pair's chosen and rejected reply."""
        scoring = model.heads["language"].scoring(self.gather_label_states(hidden, batch))
        losses = vocabulary_loss.token_losses(scoring, batch.label_ids, model.operations)
        replies = tf.reshape(separate_texts(batch).example_indices, [-1])
        reply_of_label = tf.where(batch.label_ids >= 0, tf.gather(replies, batch.label_indices), -1)
        sums = tf.math.unsorted_segment_sum(losses, reply_of_label, 2 * tf.size(batch.example_mask))
        return -tf.reshape(sums, [-1, 2])

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        gains = self._log_probs(model, hidden, batch) - batch["examples/reference"]
        rewards = self.options.beta * gains
        margins = rewards[:, 0] - rewards[:, 1]
        is_ranked_right = tf.cast(margins > 0, tf.float32)
        each = {"loss": tf.nn.softplus(-margins), _MARGIN: margins, _ACCURACY: is_ranked_right}
        return {term: tf.reduce_sum(values * batch.example_mask) for term, values in each.items()}

    def metrics_from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        return {}
