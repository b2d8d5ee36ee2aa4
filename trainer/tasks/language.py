"""What the tasks that predict tokens share: the loss over the vocabulary, blocks of text and generation."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from more_itertools import chunked, flatten

from trainer.config import Config
from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.hub import generation_config
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.layers.dropout import DropoutRng
from trainer.layers.vocabulary_loss import summed_loss, token_scores
from trainer.models.batch import Batch
from trainer.models.generation.logits import GenerationConfig
from trainer.models.generation.search import generate
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Outputs, Task
from trainer.tasks.parts import Batching, Exporting, PretrainedHead, Serving, Setup

BLOCK_TOKENS_A_CHUNK = 2**18
NO_LIMIT = 2**30
PROMPT_CUT = "examples/prompt_cut"


def cut_into_blocks(texts: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    """Joins the texts end to end, and cuts them every `size` tokens. The last block may be short."""
    return chunked(flatten(texts), size)


class Question(NamedTuple):
    record: Any  # as `read` gives it for a file to predict
    prompt: str
    expected: str | None


class LanguageTask(Task, Setup, PretrainedHead, Batching, Serving):
    """A task that predicts tokens at its examples' label positions, the stream `picks`."""

    term = "loss"

    def head(self) -> HeadRequest:
        return HeadRequest(self.name)

    def weights(self, examples: Examples) -> dict[str, float]:
        return {self.term: int(examples.lengths["picks"].sum())}

    def gather_label_states(self, hidden: Any, batch: Batch) -> tf.Tensor:
        """The vectors at the label positions, from what `forward` gave."""
        return tf.gather(hidden, batch.label_indices)

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        scoring = model.heads["language"].scoring(self.gather_label_states(hidden, batch))
        labels = batch.label_ids
        if noise.training:
            weight = batch.loss_weight(self.term)
            return {self.term: summed_loss(scoring, labels, weight, model.operations)}
        losses, _ = token_scores(scoring, labels, model.operations)
        return {self.term: tf.reduce_sum(losses)}

    def metrics_from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(losses[self.term], 700))}


class GeneratingTask(LanguageTask, Exporting):
    text_signature = "trainer.tasks.generated_text.GenerationSignature"
    reads_target_files = True
    takes_conversations = True
    trained_here = False
    longest_target = 0  # of the training data, in tokens

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        generation_config.check_stored_settings(source)

    def setup(self, scan: Any, training: bool) -> None:
        # A checkpoint from elsewhere generates just as it does in transformers.
        self.trained_here = training or self.source.notes.get("task") == self.name

    def observe_training_data(self, splits: list[Split]) -> None:
        self.longest_target = max(split.longest_target for split in splits)
        self.forget_search()

    def forget_search(self) -> None:
        """Call it once the config, or the longest target, has changed."""
        for cached in ("generation", "search"):
            vars(self).pop(cached, None)

    @property
    def prompt_limit(self) -> int:
        """The longest prompt for generation. An export's training length does not limit it."""
        return self.config.data.max_length or self.encoder.spec.body.max_length or NO_LIMIT

    def taught_end_ids(self) -> list[int]:
        """The tokens that end a target in training, the usual one first."""
        return [self.encoder.end_id]

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        settings = generation_config.merge_settings(self.source, self.config.generation)
        needed = 0 if self.config.generation.max_new_tokens else self.longest_target
        decoder = self.encoder.spec.stacks[-1]
        settings = generation_config.with_new_tokens(settings, decoder.max_length, needed)
        if not self.trained_here:
            return settings
        pad_id = self.encoder.tokenizer.pad_token_id
        if pad_id is not None and pad_id >= decoder.vocabulary:
            pad_id = None  # The tokenizer has this token, but the model does not.
        return generation_config.with_trained_ids(settings, self.taught_end_ids(), pad_id)

    @functools.cached_property
    def search(self) -> GenerationConfig:
        return generation_config.parse_settings(self.generation, self.config.run.seed)

    def generation_for(self, split: Split) -> GenerationConfig | None:
        """How `outputs` generates text for this split, if it does. The memory plan counts its cache."""
        raise NotImplementedError

    def as_question(self, record: Any) -> Question | None:
        """An evaluation record as one to answer, for the report. None if it has no prompt."""
        return None

    def packs(self, split: Split) -> bool:
        return self.generation_for(split) is None

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> Any:
        return model(batch=batch, noise=noise) if batch.has_label_positions else None

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        search = self.generation_for(split)
        return {"examples/generated": generate(model, batch, search)} if search else {}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        ids = [each for each in outputs[0]["examples/generated"].tolist() if each >= 0]
        search = self.search
        was_forced = bool(search.forced_last_ids) and len(ids) == search.max_new_tokens
        has_ended = bool(ids) and ids[-1] in search.end_ids and not was_forced
        if ids and ids[-1] in self.unwritten_end_ids:
            ids.pop()
        line = {"text": self.encoder.decode(ids)}
        return line if has_ended and not outputs[0].get(PROMPT_CUT) else line | {"truncated": True}

    @functools.cached_property
    def unwritten_end_ids(self) -> list[int]:
        """Decoding skips special tokens, but a chat template's end token need not be one."""
        added = self.encoder.backend.get_added_tokens_decoder()
        return [each for each in self.search.end_ids if each in added]

    def exported_config(self) -> dict[str, Any]:
        return generation_config.config_ids(self.source, self.generation, self.taught_end_ids()[0])

    def generation_config(self) -> dict[str, Any] | None:
        return self.generation
