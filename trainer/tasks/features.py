"""Fixed vectors from chosen layers, pooled or for each token. Nothing is trained."""

import logging
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.data.examples import Examples
from trainer.errors import UserError
from trainer.hub.sentence_modules import sentence_modules
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks import pooling, rows
from trainer.tasks.base import Outputs, Task
from trainer.tasks.split import Split

logger = logging.getLogger("trainer")


class Features(Task):
    name = "features"
    trains = False

    def settle(self, survey: Any, training: bool) -> None:
        self.layers = self.config.features.layers or [-1]
        self.pooling = self.config.features.pooling
        depth = 0 if self.config.model.keras_model else self.encoder.spec.body.layers
        if any(not -depth - 1 <= layer <= depth for layer in self.layers):
            raise UserError(
                f"Features.layers is {self.layers}, but the model has {depth} layers. "
                f"Use 0 (the embeddings) to {depth}, or count back from -1."
            )
        if self.pooling != "none":
            self._compare_with_checkpoint()

    def _compare_with_checkpoint(self) -> None:
        try:
            modules = sentence_modules(self.source)
        except UserError:
            return  # here the files only inform a notice
        if modules.poolings and modules.poolings != [self.pooling]:
            remedy = "This trainer has no such pooling."
            if modules.poolings in (["mean"], ["first"], ["last"]):
                remedy = (
                    f'For the vectors that it was trained for, set Features.pooling="{modules.poolings[0]}".'
                )
            logger.warning(
                '%s asks for the pooling "%s", but Features.pooling is "%s". %s',
                *(self.source.name, " + ".join(modules.poolings), self.pooling, remedy),
            )
        if modules.later:
            logger.warning(
                "%s lists further steps in modules.json (%s). They are not applied to these vectors.",
                *(self.source.name, ", ".join(modules.later)),
            )

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        return rows.texts(split, self.config.data)

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        return Examples.of(rows.framed(self.encoder, records, split))

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> tf.Tensor:
        states = model.states(batch, noise)
        return tf.concat([tf.cast(states[layer], tf.float32) for layer in self.layers], -1)

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        if self.pooling == "none":
            return {"tokens/embedding": hidden}
        if self.pooling != "mean":
            return {"examples/embedding": tf.gather(hidden, batch[f"examples/{self.pooling}"])}
        return {"examples/embedding": pooling.mean_of_tokens(hidden, batch)}

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text",) if self.config.data.pair_column is None else ("text", "pair")

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        if self.pooling != "none":
            return {"embedding": outputs[0]["examples/embedding"].tolist()}
        tokens = self.encoder.tokenizer.convert_ids_to_tokens(outputs[0]["tokens/ids"].tolist())
        return {"tokens": tokens, "embedding": outputs[0]["tokens/embedding"].tolist()}
