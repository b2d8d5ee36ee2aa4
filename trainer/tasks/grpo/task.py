"""GRPO: samples a group of completions for each prompt, and learns from those that beat their group."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from more_itertools import chunked
from tensorflow.python.eager import record as gradient_tape

from trainer.config import Config, Model
from trainer.data import readers
from trainer.data.batching.order import hashed
from trainer.data.examples import Examples, spans, starts_of
from trainer.data.formats import fields
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub import generation_config
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.layers import vocabulary_loss
from trainer.layers.dropout import DropoutRng
from trainer.layers.parameters import disable_adapters
from trainer.models.batch import Batch
from trainer.models.generation.logits import GenerationConfig
from trainer.models.transformer import Transformer
from trainer.runtime.host_collectives import HostCollectives
from trainer.tasks.base import MEASURE, Losses, Outputs, Scores, settings_property
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.encoding import encode_records
from trainer.tasks.grpo import loss, records, statistics
from trainer.tasks.grpo.formats import RolloutFormat
from trainer.tasks.grpo.records import ROW_BYTES, PromptRecord, Row
from trainer.tasks.grpo.rewards import Completion, Rewards, reward_model_names
from trainer.tasks.grpo.settings import GRPOSettings
from trainer.tasks.language import Question
from trainer.tasks.parts import FrozenModel
from trainer.tasks.rollouts import RewardModelCall, Rollouts, ScoredRollouts, TrainerProgress

logger = logging.getLogger("trainer")

_KL = f"{MEASURE}kl"
_ADVANTAGES = "picks/advantages"
_MODEL_NAME_FIELDS = ("name", "revision", "adapter", "adapter_revision", "quantization")
_SCORED_AT_ONCE = 256  # held-out completions


def _build_examples(
    prompts: Sequence[list[int]], ids: Sequence[list[int]], advantages: np.ndarray
) -> Examples:
    """A completion's last token is only a label, so a sequence never passes the model's last position."""
    pairs = list(zip(prompts, ids, strict=True))
    examples = Examples.of(
        {
            "tokens/ids": [prompt + completion[:-1] for prompt, completion in pairs],
            "picks/positions": [
                range(len(prompt) - 1, len(prompt + completion) - 1) for prompt, completion in pairs
            ],
            "picks/labels": ids,
            "examples/index": range(len(pairs)),
        }
    )
    return examples.updated({_ADVANTAGES: np.repeat(advantages, examples.lengths["picks"])})


def _list_prompt_ids(examples: Examples) -> list[list[int]]:
    return [example["tokens/ids"].tolist() for example in examples.one_by_one()]


class GRPO(CausalLM, FrozenModel, Rollouts):
    name = "grpo"
    frozen_parameter = "GRPO.beta"
    frozen_is_reference = True
    frozen_runs_each_step = True
    options = settings_property(GRPOSettings)
    format: RolloutFormat
    rewards: Rewards

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        self.format = RolloutFormat(self)

    def head(self) -> HeadRequest:
        return HeadRequest(CausalLM.name)

    def needs_labels(self, split_name: str) -> bool:
        return False

    def setup(self, scan: Any, training: bool) -> None:
        # A model is evaluated on the very prompts that it would train on.
        super().setup(scan, training or scan is not None)
        if scan is None:
            return
        self._ask_as_tuned(scan)
        if training:
            self._check_sampling()
        self.rewards = Rewards(self.options, self.sampling.max_new_tokens)

    def _ask_as_tuned(self, scan: dict[str, Any]) -> None:
        """A model that was tuned here gets its prompts in the form that it has learnt to answer."""
        notes = self.source.notes
        knows_only_chats = notes.get("chats", False) and not notes.get("plain_prompts", False)
        tuned = {"as_chat": notes.get("as_chat") or knows_only_chats, "headed": notes.get("headed", False)}
        self.format.choose(scan, tuned, training=True)
        self.space_starts_target = notes.get("space_starts_target", False)

    def observe_training_data(self, splits: list[Split]) -> None:
        """Prompts have no targets from which to learn a length or a format."""

    def greater_is_better(self, metric: str) -> bool | None:
        return True if metric.startswith("rewards/") else super().greater_is_better(metric)

    # The reference.

    @functools.cached_property
    def _trains_only_new_adapters(self) -> bool:
        """Whether switching the adapters off gives the starting model."""
        head = self.source.architecture(self.head()).spec.heads["language"]
        head_trains = head.transform or head.norm or (head.bias and not head.fixed_bias)
        return bool(self.config.model.lora_rank and not self.config.model.adapter and not head_trains)

    def frozen_model(self, training: bool) -> Model | None:
        if not (training and self.options.beta) or self._trains_only_new_adapters:
            return None
        if self.config.model.random_weights:
            raise UserError("With Model.random_weights there is no reference. Set GRPO.beta=0.")
        return Model(**{name: getattr(self.config.model, name) for name in _MODEL_NAME_FIELDS})

    # Reading. A file to predict is answered as causal_lm would answer it.

    def _scan_fields(self, table: readers.Table, split: Split) -> fields.Fields | None:
        return self.format.find_fields(table, split, self.format.as_chat)

    def read(self, split: Split) -> Iterator[Any]:
        return super().read(split) if split.name == "predict" else records.read_records(self.format, split)

    def text_of(self, record: Any) -> str:
        return super().text_of(record.model_input if isinstance(record, PromptRecord) else record)

    def as_question(self, record: Any) -> Question | None:
        return super().as_question(record.model_input)

    def encoding_settings(self) -> dict[str, Any]:
        used = [each for each in self.options.rewards or () if isinstance(each, str)]
        return super().encoding_settings() | self.prompt_settings() | {"checked_for": used}

    def encode_file(self, split: Split) -> Iterator[Examples]:
        return encode_records(self, split)

    def encode(self, records: list[Any], split: Split) -> Examples:
        if split.name == "predict":
            return super().encode(records, split)
        for record in records:
            if not record.prompt:
                raise UserError(f"{record.model_input.where} has an empty prompt. Fill it in, or remove it.")
            self.rewards.shipped.check_row(record.columns, record.model_input.where)
        prompts = super().encode([record.model_input for record in records], split)
        stored = [record.to_bytes() for record in records]
        return prompts.updated(
            {ROW_BYTES: np.frombuffer(b"".join(stored), np.uint8)}, row=np.array(list(map(len, stored)))
        )

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        return records.without_rows(examples)

    # Sampling.

    @functools.cached_property
    def sampling(self) -> GenerationConfig:
        """As in TRL, the checkpoint's own sampling settings are not used, but only its end tokens."""
        asked = {name: value for name, value in vars(self.config.generation).items() if value is not None}
        positions = self.encoder.spec.body.max_length or generation_config.DEFAULT_NEW_TOKENS
        defaults: dict[str, Any] = {
            "max_new_tokens": min(generation_config.DEFAULT_NEW_TOKENS, positions),
            "temperature": 1.0,
        }
        end_ids = generation_config.end_ids(self.generation)
        return GenerationConfig(**defaults | asked, end_ids=end_ids, seed=self.config.run.seed)

    def _check_sampling(self) -> None:
        if not self.sampling.temperature or self.sampling.top_k == 1 or self.sampling.beams > 1:
            raise UserError(
                "GRPO learns from completions that differ, so it must sample them. Set "
                "Generation.temperature above 0, and unset Generation.beams and any Generation.top_k of 1."
            )

    def generation_for(self, split: Split) -> GenerationConfig | None:
        if split.name == "train":
            return None
        return self.search if split.name == "predict" else self.sampling

    @property
    def group_size(self) -> int:
        return self.options.generations

    @property
    def max_rollout_tokens(self) -> int:
        return self.sampling.max_new_tokens

    def copy_prompts(self, prompts: Examples, step: int) -> Examples:
        which = np.repeat(np.arange(len(prompts)), self.group_size)
        lengths = prompts.lengths["tokens"]
        ids = prompts["tokens/ids"][spans(starts_of(lengths)[which], lengths[which])]
        # An example's index keys its random draws, so each step and each place in it has its own.
        keys = hashed(step, np.arange(len(which))) >> np.uint64(34)
        indices = {"examples/index": keys, "examples/record": prompts["examples/record"][which]}
        return Examples({"tokens/ids": ids}, {"tokens": lengths[which]}).updated(indices)

    def placeholder_examples(self, copies: Examples, step: int) -> Examples:
        """Each completion repeats its prompt. The length varies by step, down to an eighth of the limit."""
        prompts = _list_prompt_ids(copies)
        positions = self.encoder.spec.body.max_length or 2**30
        length = max(1, self.max_rollout_tokens >> (step - 1) % 4)
        ids = [
            list(
                itertools.islice(
                    itertools.cycle(prompt), place, place + min(length, positions + 1 - len(prompt))
                )
            )
            for place, prompt in enumerate(prompts)
        ]
        return _build_examples(prompts, ids, np.cos(np.arange(len(prompts))))

    # Rewards.

    def reward_models(self) -> list[str]:
        return reward_model_names(self.options)

    @property
    def wraps_prompts_as_chat(self) -> bool:
        return self.format.as_chat

    def connect_rewards(self, hosts: HostCollectives, models: dict[str, RewardModelCall]) -> None:
        self.rewards.connect(hosts, models)

    def describe_rewards(self) -> str:
        weighted = zip(self.rewards.names, self.rewards.weights, strict=True)
        return " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in weighted)

    def _read_completion(self, row: Row, generated: np.ndarray) -> Completion:
        ids = generated[generated >= 0].tolist()
        has_ended = ids[-1] in self.sampling.end_ids
        is_unwritten = has_ended and ids[-1] in self.encoder.backend.get_added_tokens_decoder()
        return Completion(row, ids, self.encoder.decode(ids[:-1] if is_unwritten else ids), not has_ended)

    def score_rollouts(
        self, prompts: Examples, sampled: Examples, progress: TrainerProgress
    ) -> ScoredRollouts:
        repeated = [
            row for row in records.decode_rows(prompts, self.config.data) for _ in range(self.group_size)
        ]
        completions = list(map(self._read_completion, repeated, sampled["examples/generated"]))
        values = self.rewards.score(completions, progress)
        totals = self.rewards.total(values)
        if np.isnan(totals).all():
            logger.warning("Step %d teaches nothing: every reward gave None.", progress.global_step + 1)
        advantages = loss.group_advantages(totals, self.group_size)
        return ScoredRollouts(
            _build_examples(_list_prompt_ids(sampled), [each.ids for each in completions], advantages),
            statistics.summarise(self.rewards, completions, values)
            | {"equal_rewards_share": statistics.share_of_equal_groups(advantages, self.group_size)},
            statistics.choose_samples(completions, totals),
        )

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        completions = [
            self._read_completion(record.as_stored(), output["examples/generated"])
            for record, (output,) in results
        ]
        chunks = chunked(completions, _SCORED_AT_ONCE)
        values = np.concatenate([self.rewards.score(chunk, self.progress) for chunk in chunks])
        metrics = statistics.summarise(self.rewards, completions, values)
        if "reward" not in metrics:
            raise UserError(
                "Every reward gave None for every held-out prompt, so there is nothing to evaluate."
            )
        return Scores(metrics, samples=statistics.choose_samples(completions, self.rewards.total(values)))

    def metrics_from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        return {}

    # The loss.

    def weights(self, examples: Examples) -> dict[str, float]:
        terms = ("loss", _KL) if self.options.beta else ("loss",)
        return dict.fromkeys(terms, int(examples.lengths["picks"].sum()))

    def _scoring(self, model: Transformer, hidden: tf.Tensor, batch: Batch) -> vocabulary_loss.Scoring:
        scoring = model.heads["language"].scoring(self.gather_label_states(hidden, batch))
        return loss.at_temperature(scoring, self.sampling.temperature)

    def _reference_log_probs(self, model: Transformer, batch: Batch) -> tf.Tensor:
        reference = model.teacher or model
        with gradient_tape.stop_recording(), disable_adapters(reference is model):
            scoring = self._scoring(reference, reference(batch=batch, noise=DropoutRng()), batch)
            losses, _ = vocabulary_loss.token_scores(scoring, batch.label_ids, reference.operations)
        return -losses

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        scoring = self._scoring(model, hidden, batch)
        log_probs = -vocabulary_loss.token_losses(scoring, batch.label_ids, model.operations)
        weights = loss.importance_ratios(log_probs) * tf.cast(batch.label_ids >= 0, tf.float32)
        policy_loss = -tf.reduce_sum(weights * batch[_ADVANTAGES])
        if not self.options.beta:
            return {"loss": policy_loss}
        kl = tf.reduce_sum(weights * loss.kl_estimates(log_probs, self._reference_log_probs(model, batch)))
        return {"loss": policy_loss + self.options.beta * kl, _KL: kl}
