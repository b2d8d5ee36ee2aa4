"""A task and a Keras model of one's own. docs/extending.md walks through this file."""

from collections.abc import Iterator
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

import trainer
from trainer import Batch, DropoutRng, Transformer


@gin.configurable
class StarRatings(trainer.Task):
    """Ordinal regression on lines of `stars<TAB>text`: one yes-or-no logit for each "more than k stars"."""

    name = "star_ratings"

    def __init__(self, config: trainer.Config, source: trainer.Pretrained, most_stars: int = 5) -> None:
        super().__init__(config, source)
        self.most_stars = most_stars

    def own_layers(self, width: int) -> dict[str, keras.Layer]:
        head = keras.layers.Dense(self.most_stars - 1)
        head.build((None, width))
        return {"thresholds": head}

    def read(self, split: trainer.Split) -> Iterator[tuple[str, int]]:
        with open(split.path, encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                stars, _, text = line.rstrip("\n").rpartition("\t")
                if split.labelled and not (stars.isdecimal() and 1 <= int(stars) <= self.most_stars):
                    raise trainer.UserError(f"{split.path} line {number}: give 1 to {self.most_stars} stars.")
                yield text, int(stars) if split.labelled else 0

    def encode(self, records: list[tuple[str, int]], split: trainer.Split) -> trainer.Examples:
        columns, cut = self.encoder.framed([text for text, _ in records])
        split.remarks["cut at Data.max_length"] += cut
        return trainer.Examples.of(columns | {"examples/stars": [stars for _, stars in records]})

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        pooled = model.per_example(model(batch=batch, noise=noise), batch)
        pooled = noise.at("thresholds").over(batch.example_ids).drop(tf.cast(pooled, tf.float32), 0.1)
        return model.own["thresholds"](pooled)

    def losses(
        self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng
    ) -> dict[str, tf.Tensor]:
        above = tf.cast(batch["examples/stars"][:, None] > tf.range(1, self.most_stars), tf.float32)
        each = tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(above, hidden), -1)
        return {"loss": tf.reduce_sum(each * batch.example_mask)}

    def outputs(
        self, model: Transformer, hidden: Any, batch: Batch, split: trainer.Split
    ) -> dict[str, tf.Tensor]:
        return {"examples/predicted": 1 + tf.reduce_sum(tf.cast(hidden > 0, tf.int32), -1)}

    def predict(self, record: Any, outputs: trainer.Outputs) -> dict[str, Any]:
        return {"label": int(outputs[0]["examples/predicted"])}

    def score(self, results: Iterator[Any]) -> trainer.Scores:
        errors = [abs(self.predict(record, outputs)["label"] - record[1]) for record, outputs in results]
        return trainer.Scores({"mae": float(np.mean(errors))})


@gin.configurable
def bag_of_words(vocabulary_size: int, width: int = 32) -> keras.Model:
    """For Model.keras_model: token ids and their mask in, a vector for each text out."""
    names = ("input_ids", "attention_mask")
    inputs = {name: keras.Input((None,), dtype="int32", name=name) for name in names}
    mask = keras.ops.cast(inputs["attention_mask"], "float32")[:, :, None]
    vectors = keras.layers.Embedding(vocabulary_size, width)(inputs["input_ids"]) * mask
    return keras.Model(inputs, keras.ops.sum(vectors, 1) / keras.ops.maximum(keras.ops.sum(mask, 1), 1.0))
