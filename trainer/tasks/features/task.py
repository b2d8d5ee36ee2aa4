"""Fixed vectors from chosen layers, pooled or for each token. Nothing is trained."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.data.examples import Examples
from trainer.data.formats import rows
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.sentence_transformers.modules import SentenceModules
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Outputs, settings_property
from trainer.tasks.embedding.sentence_task import SentenceTask
from trainer.tasks.features.settings import FeaturesSettings


class Features(SentenceTask):
    name = "features"
    trains = False
    remedy = " For the body's own hidden states, set Features.pooling."
    options = settings_property(FeaturesSettings)

    @property
    def layers(self) -> list[int]:
        return list(self.options.layers or [-1])

    @property
    def is_by_token(self) -> bool:
        return self.options.pooling == "none"

    @property
    def _num_layers(self) -> int:
        return 0 if self.config.model.keras_model else self.encoder.spec.body.layers

    def choose_modules(self, stored: SentenceModules) -> SentenceModules:
        pooling = self.options.pooling
        if pooling is None and self.layers in ([-1], [self._num_layers]):
            return stored
        # The modules after the pooling were made for the checkpoint's own pooling of its last layer.
        bare = dataclasses.replace(stored, layers={}, weight_files={}, kept_dimensions=None)
        if pooling is None:
            return bare
        return dataclasses.replace(bare, poolings=[pooling], pools_prompt=True, unsupported=[])

    def setup(self, scan: Any, training: bool) -> None:
        count = self._num_layers
        if any(not -count - 1 <= layer <= count for layer in self.layers):
            raise UserError(
                f"Features.layers is {self.layers}, but the model has {count} layers. "
                f"Use 0 (the embeddings) to {count}, or count back from -1."
            )

    def head(self) -> HeadRequest:
        return HeadRequest("none", after_pooling=self.modules.layers)

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        return rows.read_texts(split, dataclasses.replace(self.config.data, prefix=self.served_prefix))

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        return Examples.of(self.encoder.encode_rows(records, split))

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        states = model.states(batch, noise)
        return tf.concat([tf.cast(states[layer], tf.float32) for layer in self.layers], -1)

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        if self.is_by_token:
            return {"tokens/embedding": hidden}
        vectors = self.pool(model, hidden, batch, DropoutRng())
        return {"examples/embedding": vectors[:, : self.modules.kept_dimensions]}

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text",) if self.config.data.pair_column is None else ("text", "pair")

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        if not self.is_by_token:
            return {"embedding": outputs[0]["examples/embedding"].tolist()}
        tokens = self.encoder.tokenizer.convert_ids_to_tokens(outputs[0]["tokens/ids"].tolist())
        return {"tokens": tokens, "embedding": outputs[0]["tokens/embedding"].tolist()}
