"""The parts of `Task` that most tasks leave as they are, grouped by when they are asked."""

import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from trainer.config import Config, Model
from trainer.data.examples import Examples
from trainer.data.schema import DataSchema
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.models.generation.logits import Search
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tokenization import preview
from trainer.tokenization.tokenizer import Encoder

if TYPE_CHECKING:
    from trainer.tasks.base import Task

_LOWER_IS_BETTER = re.compile(r"(loss|perplexity|mse|mae|error)$|(^|_)(wer|cer|ter|ppl|nll|error_rate)$")
_GREATER_IS_BETTER = re.compile(
    r"(^|[\W_])(accuracy|acc|f1|precision|recall|auc|mcc|matthews|kappa|pearson|spearman|r2|exact_match"
    r"|bleu|chrf|rouge\w*|meteor|mrr|ndcg|map|reward)([\W_]|$)"
)


class Preparing:
    """Before the model is built: for a task whose head or encoding depends on its data."""

    schema = DataSchema()  # the job sets it before `survey`

    def survey(self, split: Split) -> Any:
        """What must be known of a whole file before encoding it, such as its labels. Cached as JSON."""

    def merged_survey(self, surveys: dict[str, Any]) -> Any:
        """One survey for a mixture, from those of its sources, by path."""
        first, *others = surveys.values()
        if any(other != first for other in others):
            raise UserError(
                "The sources of Data.mixture differ in their surveys, and this task has no merged_survey."
            )
        return first

    def settle(self, survey: Any, training: bool) -> None:
        """Takes in the survey of the training or evaluation file, or None when there is neither."""

    def note_training_data(self, splits: list[Split]) -> None:
        """Takes in what was learnt while the training file, or each source of a mixture, was encoded."""

    def head(self) -> HeadRequest:
        return HeadRequest("none")

    def disables_dropout(self) -> bool:
        """Whether the checkpoint's and LoRA's dropout is off. Model.dropout and its like still apply."""
        return False

    def classes(self) -> list[str] | None:
        """The names of the head's rows, for the run to record."""
        return None

    def needs_labels(self, split_name: str) -> bool:
        return True

    def settings(self) -> dict[str, Any]:
        """Whatever else decides how records are encoded. Part of the token cache's key."""
        return {}

    def checkpoint_settings(self) -> dict[str, Any]:
        """What the model's other files decide about the loss, such as its pooling. A resume compares it."""
        return {}


class Batching:
    """On the host, as examples are held out, drawn and packed."""

    # Above 1, a record's examples stay in one step, the batch size counts records, and this is their most.
    examples_a_record = 1
    texts_an_example = 1  # each of up to Data.max_length tokens

    def text_of(self, record: Any) -> str | None:
        """What makes two records the same input. With None, their tokens do."""
        return None

    def running_text(self, split: Split) -> Iterator[str] | None:
        """The text of each row, if the rows are joined and cut into blocks."""
        return None

    def strata(self, column: Callable[[str], np.ndarray]) -> np.ndarray | None:
        """What a held-out share is balanced over; `column(field)` gives a field of all examples."""
        return None

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        """Adds what is not cached. Must be a pure function of its arguments and the seed."""
        return examples

    def most_picks(self, split: Split, positions: int, examples: int) -> int:
        """The most picks that so many positions, in so many examples, can have."""
        return positions

    def search_on(self, split: Split) -> Search | None:
        """How `outputs` generates text for this split, if it does. The memory plan counts its cache."""
        return None

    def packs(self, split: Split) -> bool:
        return True


class Spanning:
    """For a loss that compares examples with each other, and so needs the whole step at once."""

    spans_steps = False

    def table_shape(self, width: int) -> tuple[int, ...]:
        raise NotImplementedError

    def table_part(self, hidden: Any, batch: Batch) -> tf.Tensor:
        """On the device: what this micro-batch adds to the step's float32 table."""
        raise NotImplementedError

    def table_losses(self, table: tf.Tensor) -> dict[str, tf.Tensor]:
        """On the device: each term's sum over the step. Training calls this in the place of `losses`."""
        raise NotImplementedError

    def table_bytes(self, width: int) -> int:
        """What those two need, for the memory plan."""
        return 0


class Guided:
    """For a task that learns from a frozen model, such as a teacher."""

    guide: "Task | None" = None  # the task as that model does it. The job sets it before `survey`.
    guide_runs_each_step = False  # as `model.teacher`. Otherwise it scores each file once, before training.

    def guide_model(self, training: bool) -> Model | None:
        return None

    def is_guided(self, split: Split) -> bool:
        return False

    def guide_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        """On the device, with the guide's model: fields to add to the token cache.

        The guide reads the stream `guide` as its tokens, where the examples have one.
        """
        raise NotImplementedError


class Describing:
    """For the summary and the scores."""

    encoder: Encoder

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        """An example as the model gets it, with what is learnt marked."""
        return preview.of_fields(self.encoder, example)

    def describe_labels(self) -> str | None:
        return None

    def greater_is_better(self, metric: str) -> bool | None:
        """Which way a score improves. None if its name is not a usual one."""
        name = metric.lower()
        if _LOWER_IS_BETTER.search(name):
            return False
        return True if _GREATER_IS_BETTER.search(name) else None

    def from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        """Metrics that follow from the mean of each loss term."""
        return {}


class Exporting:
    """For model/ and the SavedModel."""

    config: Config

    def exported_config(self) -> dict[str, Any]:
        """Entries for the export's config.json."""
        return {}

    def exported_notes(self) -> dict[str, Any]:
        """What this task wants to find in `source.notes` when it loads the export."""
        return {}

    def exported_files(self) -> dict[str, Any]:
        """Further JSON files for the export, by path."""
        return {}

    @property
    def served_prefix(self) -> str:
        """What a SavedModel puts before each text."""
        return self.config.data.prefix

    def generation_config(self) -> dict[str, Any] | None:
        return None

    @property
    def text_inputs(self) -> tuple[str, ...]:
        """The strings that a SavedModel takes. With none, it takes token ids."""
        return ()

    @property
    def serves_segments(self) -> bool:
        """Whether a SavedModel takes token_type_ids."""
        return False
