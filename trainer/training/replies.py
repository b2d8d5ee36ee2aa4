"""A generator's replies to a few evaluation prompts, which the report shows before and after training."""

import copy
import itertools
import logging
from dataclasses import replace

from more_itertools import unique_everseen

from trainer.errors import UserError
from trainer.jobs.prediction_data import dataset_to_predict
from trainer.jobs.session import Session
from trainer.tasks.language import GeneratingTask, Question

logger = logging.getLogger("trainer")

_MOST_NEW_TOKENS = 128  # This shows a reply's manner, and a starting model may never stop by itself.
_RECORDS_SEARCHED = 1000


def choose_questions(session: Session) -> list[Question]:
    """The first evaluation records with different prompts."""
    task = session.task
    records = session.evaluation and session.evaluation.records
    if not (records and isinstance(task, GeneratingTask)):
        return []
    questions = (task.as_question(record) for _, record in itertools.islice(records, _RECORDS_SEARCHED))
    distinct = unique_everseen(filter(None, questions), lambda question: question.prompt)
    return list(itertools.islice(distinct, session.config.training.report_replies))


def write_replies(session: Session, questions: list[Question]) -> list[str]:
    """Every worker must call it. A run never fails for want of these, so the list may be empty."""
    if not questions:
        return []
    task = copy.copy(session.task)
    assert isinstance(task, GeneratingTask) and session.evaluation
    # The memory was planned for prompts of the training length.
    task.config = task.config.with_parameters({"Data.max_length": task.encoder.max_length})
    try:
        task.search = replace(task.search, max_new_tokens=min(task.search.max_new_tokens, _MOST_NEW_TOKENS))
        prompts = dataset_to_predict(task, session.evaluation.split.path, [each.record for each in questions])
        lines = session.answer(task, prompts)
    except UserError as error:
        logger.info("The report will show no replies. %s", error)
        return []
    return [line["text"] + " \N{HORIZONTAL ELLIPSIS}" * line.get("truncated", False) for line in lines]
