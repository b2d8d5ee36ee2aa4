"""What `trainer` exports for writing a task. It is imported at first use, since it loads TensorFlow."""
# ruff: noqa: F401

from trainer.data.split import Split
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.layers.dropout import DropoutRng
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Outputs, Scores, Task
from trainer.tasks.parts import (
    Batching,
    Exporting,
    FrozenModel,
    GradCache,
    PretrainedHead,
    Serving,
    Setup,
    WholeFile,
)
