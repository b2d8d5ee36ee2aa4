"""What the engine asks of a task. docs/extending.md shows how to write one."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import keras
import numpy as np
import tensorflow as tf
from more_itertools import chunked

from trainer.config import Config
from trainer.data import readers
from trainer.data.examples import RECORDS_A_CHUNK, Examples
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.pretrained import Pretrained
from trainer.layers.dropout import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.optional import Batching, Describing, Exporting, Guided, Preparing, Spanning
from trainer.tokenization.tokenizer import Encoder

Outputs = list[dict[str, np.ndarray]]  # for each example of one record, its fields and the model's outputs
MEASURE = "measure/"  # begins the name of a term that is logged like a loss, but is no part of it


@dataclass
class Scores:
    metrics: dict[str, Any]
    mistakes: list[dict[str, Any]] = field(default_factory=list)  # text, expected, predicted and loss


def text_digests(texts: Iterable[str]) -> np.ndarray:
    """[texts, 2] of int32. Texts that differ only in case, spacing or Unicode form have the same digest."""
    digests = bytearray()
    for text in texts:
        words = unicodedata.normalize("NFKC", text).casefold().split()
        digests += hashlib.blake2b(" ".join(words).encode(errors="replace"), digest_size=8).digest()
    return np.frombuffer(digests, np.int32).reshape(-1, 2)


def token_texts(examples: Examples) -> list[str]:
    """Each example's tokens, written out for `text_digests`."""
    ends = np.cumsum(examples.lengths["tokens"])[:-1]
    return [ids.tobytes().hex() for ids in np.split(examples["tokens/ids"], ends)]


def total_loss(terms: dict[str, float]) -> float:
    return sum(value for term, value in terms.items() if not term.startswith(MEASURE))


def by_row(values: tf.Tensor, batch: Batch) -> tf.Tensor:
    """[rows * length, ...] as [rows, length, ...]."""
    return tf.reshape(values, [*tf.unstack(tf.shape(batch["tokens/ids"]), 2), *values.shape[1:]])


class Task(Preparing, Batching, Spanning, Guided, Describing, Exporting):
    """A record is one of the user's rows. It is encoded as one example, or as several.

    Its parents, in optional.py, hold the methods that most tasks leave alone.
    """

    name: ClassVar[str] = "custom"
    usual_length: ClassVar[int] = 512
    trains: ClassVar[bool] = True
    reads_target_files: ClassVar[bool] = False

    def __init__(self, config: Config, source: Pretrained) -> None:
        self.config = config
        self.source = source
        self.encoder = Encoder(source, config.data, self.usual_length)
        self.new_output = False  # whether the checkpoint's output layer must be replaced
        self.kept_rows: dict[int, int] = {}  # rows of the new layer that start as rows of the old

    # Every task writes these three.

    def read(self, split: Split) -> Iterator[Any]:
        """The file's records, in order."""
        raise NotImplementedError

    def encode(self, records: list[Any], split: Split) -> Examples:
        """Where a record is not one example, `examples/record` gives each example's place in `records`."""
        raise NotImplementedError

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: Noise) -> dict[str, tf.Tensor]:
        """On the device: each term's float32 sum over the micro-batch. Filler must add nothing."""
        raise NotImplementedError

    # For a head of its own, or a loss that is no mean over examples.

    def own_layers(self, width: int) -> dict[str, keras.Layer]:
        """Built Keras layers to train with the model. They are then in `model.own`."""
        return {}

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> Any:
        """On the device: what `losses` and `outputs` get as `hidden`."""
        return model(batch=batch, noise=noise)

    def weights(self, examples: Examples) -> dict[str, float]:
        """What each loss term is divided by, over a whole step."""
        return {"loss": len(examples)}

    # For predictions and scores.

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        """New fields for `predict` and `score`: [slots, ...], or [rows * length, ...] for a token stream."""
        return {}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        """A line of predictions.jsonl."""
        raise UserError(f"The task {self.name} makes no predictions: it has no predict method.")

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        return Scores({})

    def records_of(self, split: Split) -> Iterator[dict[str, Any]]:
        """For `read`: the rows of a table in any of our formats, or in memory, by column name."""
        table = readers.open_table(split.path, self.config.data)
        for row in table.rows(keep_blank=split.keeps_blank_rows):
            yield dict(zip(table.columns, row.values, strict=True))

    # These follow from the methods above.

    def chunks(self, split: Split) -> Iterator[Examples]:
        """The whole file, encoded."""
        for records in chunked(self.read(split), RECORDS_A_CHUNK):
            examples = self.encode(records, split)
            places = examples.fields.get("examples/record", np.arange(len(records)))
            digests = text_digests(self._texts_of(records, examples, places))
            yield examples.updated(
                {"examples/record": places + split.rows, "examples/digest": digests[places]}
            )
            split.rows += len(records)

    def _texts_of(self, records: list[Any], examples: Examples, places: np.ndarray) -> list[str]:
        texts = [self.text_of(record) for record in records]
        if None not in texts:
            return cast(list[str], texts)
        by_tokens = [""] * len(records)
        for place, tokens in zip(places, token_texts(examples), strict=True):
            by_tokens[place] += tokens
        return by_tokens

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        """A SavedModel's outputs for a batch of one example a row."""
        outputs = self.outputs(model, self.forward(model, batch, Noise()), batch, Split("predict", ""))
        return {
            name.partition("/")[2]: by_row(value, batch) if name.startswith("tokens/") else value
            for name, value in outputs.items()
        }
