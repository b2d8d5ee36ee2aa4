"""A file a task: how to read and encode its data, its loss and weight, its metrics and predictions."""

from collections.abc import Callable

from trainer.config import Config
from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained
from trainer.tasks.base import Task
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.classification import Classification
from trainer.tasks.features import Features
from trainer.tasks.masked_lm import MaskedLM
from trainer.tasks.question_answering import QuestionAnswering
from trainer.tasks.seq2seq import Seq2Seq
from trainer.tasks.tagging import Tagging

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (Classification, Tagging, QuestionAnswering, MaskedLM, CausalLM, Seq2Seq, Features)
}


def task_class(config: Config) -> Callable[[Config, Pretrained], Task]:
    wanted = config.run.task
    if callable(wanted):
        return wanted
    if wanted not in TASKS:
        raise UserError(f"Run.task is {wanted!r}, which is no task. {suggestion(wanted, TASKS)}")
    return TASKS[wanted]
