"""A file a task: how to read and encode its data, its loss and weight, its metrics and predictions."""

from collections.abc import Callable

from trainer.config import Config
from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained
from trainer.tasks.base import Task
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.classification.task import Classification
from trainer.tasks.distillation.task import DISTILLED
from trainer.tasks.dpo.task import Preference
from trainer.tasks.embedding.task import Embedding
from trainer.tasks.features.task import Features
from trainer.tasks.masked_lm.task import MaskedLM
from trainer.tasks.question_answering.task import QuestionAnswering
from trainer.tasks.seq2seq.task import Seq2Seq
from trainer.tasks.tagging.task import Tagging

_SHIPPED = (
    Classification,
    Tagging,
    QuestionAnswering,
    MaskedLM,
    CausalLM,
    Seq2Seq,
    Features,
    Embedding,
    Preference,
)
TASKS: dict[str, type[Task]] = {task.name: task for task in _SHIPPED}


def task_class(config: Config) -> Callable[[Config, Pretrained], Task]:
    wanted = config.run.task
    if not callable(wanted) and wanted not in TASKS:
        raise UserError(f"Run.task is {wanted!r}, which is no task. {suggestion(wanted, TASKS)}")
    if not config.distillation.teacher:
        return wanted if callable(wanted) else TASKS[wanted]
    if callable(wanted) or wanted not in DISTILLED:
        raise UserError(
            f"Distillation.teacher is set, but only these tasks take one: {', '.join(DISTILLED)}."
        )
    return DISTILLED[wanted]
