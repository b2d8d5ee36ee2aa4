"""What the tasks that predict tokens share: the loss over the vocabulary, blocks of text and generation."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from trainer.data.examples import Examples
from trainer.hub import generation_config
from trainer.hub.architecture import HeadRequest
from trainer.layers.noise import Noise
from trainer.models.generation import generate
from trainer.models.sampling import Search
from trainer.models.stack import Batch, Tokens
from trainer.models.transformer import Transformer
from trainer.tasks.base import Outputs, Task

BLOCK_TOKENS_A_CHUNK = 2**18


def blocks(texts: Iterable[list[int]], size: int) -> Iterator[list[int]]:
    """The texts end to end, cut every `size` tokens. The last block may be short."""
    pending: list[int] = []
    for ids in texts:
        pending.extend(ids)
        whole = len(pending) - len(pending) % size
        yield from (pending[start : start + size] for start in range(0, whole, size))
        del pending[:whole]
    if pending:
        yield pending


class LanguageTask(Task):
    """Its examples have picks: the positions whose token is predicted."""

    term = "loss"

    def head(self) -> HeadRequest:
        return HeadRequest(self.name)

    def weights(self, examples: Examples) -> dict[str, float]:
        return {self.term: int(examples.lengths["picks"].sum())}

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: Noise) -> dict[str, tf.Tensor]:
        head, picked, labels = (
            model.heads["language"],
            tf.gather(hidden, batch["picks/cells"]),
            batch["picks/labels"],
        )
        if noise.training:
            return {self.term: head.summed_loss(picked, labels, batch[f"factors/{self.term}"])}
        return {self.term: tf.reduce_sum(head.token_scores(picked, labels)[0])}

    def from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(losses[self.term], 700))}


class GeneratingTask(LanguageTask):
    reads_target_files = True
    usual_new_tokens = generation_config.DEFAULT_NEW_TOKENS

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        return generation_config.merged(self.source, self.config.generation)

    @functools.cached_property
    def search(self) -> Search:
        return generation_config.search_for(self.generation, self.config.run.seed, self.usual_new_tokens)

    def generated(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        return {"examples/generated": generate(model, Tokens.of(batch, "tokens"), self.search)}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        return {"text": self.encoder.decode(outputs[0]["examples/generated"].tolist())}

    def generation_config(self) -> dict[str, Any] | None:
        return self.generation
