"""What the engine asks of a task. docs/extending.md shows how to write one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import keras
import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.config.scopes import TaskSettings
from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.split import DataSchema, Split
from trainer.errors import UserError
from trainer.hub.pretrained import Pretrained
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tokenization import preview
from trainer.tokenization.tokenizer import Tokenizer

Outputs = list[dict[str, np.ndarray]]  # For each example of one record: its fields and the model's outputs.
Losses = dict[str, tf.Tensor]  # By loss term.
MEASURE = "measure/"  # A term whose name starts so is logged like a loss, but is no part of it.

_LOWER_IS_BETTER = re.compile(r"(loss|perplexity|mse|mae|error)$|(^|_)(wer|cer|ter|ppl|nll|error_rate)$")
_GREATER_IS_BETTER = re.compile(
    r"(^|[\W_])(accuracy|acc|f1|precision|recall|auc|mcc|matthews|kappa|pearson|spearman|r2|exact_match"
    r"|bleu|chrf|rouge\w*|meteor|mrr|ndcg|map|reward)([\W_]|$)"
)


@dataclass
class Scores:
    metrics: dict[str, Any]
    mistakes: list[dict[str, Any]] = field(default_factory=list)  # text, expected, predicted and loss
    samples: list[dict[str, Any]] = field(default_factory=list)  # prompt, completion and reward
    notes: list[str] = field(default_factory=list)  # sentences that are shown with the final scores


def total_loss(terms: dict[str, float]) -> float:
    return sum(value for term, value in terms.items() if not term.startswith(MEASURE))


def by_row(values: tf.Tensor, batch: Batch) -> tf.Tensor:
    """[rows * length, ...] as [rows, length, ...]."""
    return tf.reshape(values, [*tf.unstack(tf.shape(batch.input_ids), 2), *values.shape[1:]])


def settings_property(scope: type[TaskSettings]) -> TaskSettings:
    """A task's own gin scope. It is looked up at each use, since a task's `config` may be replaced."""
    return cast(TaskSettings, property(lambda task: task.config.get(scope)))


class Task:
    """A record is one of the user's rows. It is encoded as one example, or as several.

    A task that needs more than these methods also inherits some of the classes in parts.py.
    """

    name: ClassVar[str] = "custom"
    default_max_length: ClassVar[int] = 512
    trains: ClassVar[bool] = True
    reads_target_files: ClassVar[bool] = False
    pipeline_tag: ClassVar[str | None] = None  # The Hugging Face Hub's name for it, for the model card.
    # For a variant of a shipped task: the gin parameter that puts it in the place of the task of its name.
    enabled_by: ClassVar[str | None] = None
    schema = DataSchema()  # The job sets it before any data is read.

    def __init__(self, config: Config, source: Pretrained) -> None:
        self.config = config
        self.source = source
        self.encoder = Tokenizer(source, config.data, self.default_max_length)
        self.served_prefix = config.data.prefix  # A SavedModel puts it before each text.

    # Every task writes these three.

    def read(self, split: Split) -> Iterator[Any]:
        """The file's records, in order."""
        raise NotImplementedError

    def encode(self, records: list[Any], split: Split) -> Examples:
        """Where a record is not one example, `examples/record` gives each example's place in `records`."""
        raise NotImplementedError

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        """On the device: each term's float32 sum over the micro-batch. Padding must add nothing."""
        raise NotImplementedError

    # For a head of its own, or a loss that is no mean over examples.

    def own_layers(self, width: int) -> dict[str, keras.Layer]:
        """Built Keras layers to train with the model. They are then in `model.own`."""
        return {}

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> Any:
        """On the device: what `losses` and `outputs` get as `hidden`."""
        return model(batch=batch, noise=noise)

    def weights(self, examples: Examples) -> dict[str, float]:
        """Each loss term's denominator, over a whole step."""
        return {"loss": len(examples)}

    # For predictions and scores.

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        """New fields for `predict` and `score`: [examples, ...], or [rows * length, ...] for tokens."""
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

    def text_of(self, record: Any) -> str | None:
        """What makes two records copies, which are held out together. With None, their tokens do."""
        return None

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        """For the summary: an example as the model gets it, with the tokens that have a loss marked."""
        return preview.of_fields(self.encoder, example)

    def greater_is_better(self, metric: str) -> bool | None:
        """Which way a score improves. None if its name is not a usual one."""
        name = metric.lower()
        if _LOWER_IS_BETTER.search(name):
            return False
        return True if _GREATER_IS_BETTER.search(name) else None

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        """A SavedModel's outputs for a batch of one example a row."""
        outputs = self.outputs(model, self.forward(model, batch, DropoutRng()), batch, Split("predict", ""))
        return {
            name.partition("/")[2]: by_row(value, batch) if name.startswith("tokens/") else value
            for name, value in outputs.items()
        }
