"""The optional parts of a task. A task inherits those that it needs, and overrides their methods."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from trainer.config import Model
from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Task

TaskPart = TypeVar("TaskPart")


def get_part(task: Task, part: type[TaskPart]) -> TaskPart:
    """The task itself if it offers that part, or else the part's defaults."""
    return task if isinstance(task, part) else part()


class Setup:
    """For a task whose head or encoding depends on its data. These run before the model is built."""

    searches_corpus = False  # Whether `score` gets the records of Data.corpus too, after the others.

    def scan(self, split: Split) -> Any:
        """What must be known of a whole file before encoding it, such as its labels. It is cached as JSON."""

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        """One scan for a mixture, from those of its sources, by path."""
        first, *others = scans.values()
        if any(other != first for other in others):
            raise UserError(
                "The sources of Data.mixture differ in their scans, and this task has no merge_scans."
            )
        return first

    def setup(self, scan: Any, training: bool) -> None:
        """Gets the scan of the training or evaluation file, or None when there is neither."""

    def observe_training_data(self, splits: list[Split]) -> None:
        """Gets the training file, or each source of a mixture, once it has been encoded."""

    def needs_labels(self, split_name: str) -> bool:
        return True

    def encoding_settings(self) -> dict[str, Any]:
        """Whatever else decides how records are encoded. It is part of the token cache's key."""
        return {}

    def checkpoint_settings(self) -> dict[str, Any]:
        """What the checkpoint's other files decide about the loss, such as pooling. A resume compares it."""
        return {}


class PretrainedHead:
    """For a task that uses a head of transformers, which the model then has in `model.heads`."""

    new_output = False  # Whether the checkpoint's output layer must be replaced.
    kept_rows: dict[int, int] = {}  # The rows of the new output layer that start as rows of the old one.

    def head(self) -> HeadRequest:
        return HeadRequest("none")

    def classes(self) -> list[str] | None:
        """The names of the head's rows, for the run to record."""
        return None

    def describe_labels(self) -> str | None:
        """The summary's line on what is learnt."""
        return None

    def metrics_from_losses(self, losses: dict[str, float]) -> dict[str, float]:
        """Metrics that follow from the mean of each loss term, as perplexity does."""
        return {}


class Batching:
    """For a task that changes how its examples are drawn, completed or packed. These run on the host."""

    # If this is above 1, a record's examples stay in one step, and the batch size counts records.
    examples_per_record = 1
    texts_per_example = 1  # Each has up to Data.max_length tokens.

    def collate(self, examples: Examples, split: Split, epoch: int) -> Examples:
        """Adds what is not cached, such as random masks. It may depend only on its arguments and the seed."""
        return examples

    def packs(self, split: Split) -> bool:
        """Whether several examples may share a row."""
        return True

    def max_label_positions(self, split: Split, positions: int, examples: int) -> int:
        """At most how many of these positions get logits over the vocabulary."""
        return positions

    def strata(self, column: Callable[[str], np.ndarray]) -> np.ndarray | None:
        """The groups that Data.eval_share is stratified by. `column(field)` gives a field of all examples."""
        return None


class WholeFile:
    """For a task that does not encode record by record, as when it cuts running text into blocks."""

    def encode_file(self, split: Split) -> Iterator[Examples]:
        raise NotImplementedError

    def running_text(self, split: Split) -> Iterator[str] | None:
        """The text of each row, if the rows are joined and cut into blocks."""
        return None


class GradCache:
    """For a contrastive loss, which needs the embeddings of the whole step. engine/objective.py runs it."""

    def embeddings_shape(self, hidden_size: int) -> tuple[int, ...]:
        """The shape of the float32 array that holds all the step's embeddings."""
        raise NotImplementedError

    def step_embeddings(self, hidden: Any, batch: Batch) -> tf.Tensor:
        """On the device: that array, with this micro-batch's entries filled in and zeros elsewhere."""
        raise NotImplementedError

    def contrastive_losses(self, embeddings: tf.Tensor) -> Losses:
        """On the device: each term's sum over the step. Training calls this in the place of `losses`."""
        raise NotImplementedError

    def contrastive_bytes(self, hidden_size: int) -> int:
        """The memory that those two need, for the plan."""
        return 0


class FrozenModel:
    """For a task that learns from a second model, which is not trained: a teacher, or DPO's reference."""

    frozen_parameter = ""  # The gin parameter that names that model, for messages.
    frozen_is_reference = False  # A reference that is the trained model's base must be rounded as that is.
    frozen_runs_each_step = False  # It is then `model.teacher`. Otherwise it scores each file once.
    frozen: Any = None  # The task as that model does it. The job sets this before `setup`.

    def frozen_model(self, training: bool) -> Model | None:
        return None

    def uses_frozen_model(self, split: Split) -> bool:
        return False

    def frozen_outputs(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        """On the device, with the frozen model: fields to add to the token cache.

        Where the examples have a stream `frozen`, that model reads it in the place of `tokens`.
        """
        raise NotImplementedError

    def disables_dropout(self) -> bool:
        """Whether the checkpoint's and LoRA's dropout is off. Model.dropout and its like still apply."""
        return False


class Exporting:
    """For a task that adds to what model/ holds."""

    def exported_config(self) -> dict[str, Any]:
        """Entries for the export's config.json."""
        return {}

    def exported_notes(self) -> dict[str, Any]:
        """What this task wants to find in `source.notes` when it loads the export."""
        return {}

    def exported_files(self) -> dict[str, Any]:
        """Further JSON files for the export, by path."""
        return {}

    def generation_config(self) -> dict[str, Any] | None:
        return None


class Serving:
    """For a task whose SavedModel takes more than token ids and their mask."""

    # The dotted name of a `TextSignature`, for a task that needs more than `serve` to answer in text.
    # It is imported only by an export, since tensorflow-text is slow to load.
    text_signature: str | None = None
    takes_conversations = False  # Whether a list of chat messages is one input to `trainer.load`'s model.

    @property
    def text_inputs(self) -> tuple[str, ...]:
        """The strings that `serving_default` takes. With none, it takes token ids."""
        return ()

    @property
    def takes_pairs(self) -> bool:
        return "pair" in self.text_inputs

    @property
    def serves_segments(self) -> bool:
        """Whether the SavedModel takes token_type_ids."""
        return False


PARTS = (Setup, PretrainedHead, Batching, WholeFile, GradCache, FrozenModel, Exporting, Serving)
