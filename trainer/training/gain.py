"""What training gained: the starting model's scores, and whether the run has barely learnt."""

import logging
import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

from trainer.errors import UserError
from trainer.jobs.session import Session
from trainer.monitoring import console
from trainer.reports.rendering import flat_scores, is_finite
from trainer.training.replies import choose_questions, write_replies

logger = logging.getLogger("trainer")

_KEY = "start"  # in job.json
# A run has barely learnt if its loss is still above this share of the first one. A new head starts by chance,
# and so has far more to gain than a model that could do the task already.
_SHARE_LEFT_OF_A_NEW_HEAD = 0.8
_SHARE_LEFT = 0.99


@dataclass(frozen=True)
class Start:
    """How the model did before step 1. It is kept in job.json, for a run that is resumed."""

    evaluation: str = ""  # the digest of the evaluation that these are of
    scores: dict[str, float] = field(default_factory=dict)
    replies: list[str] = field(default_factory=list)

    @classmethod
    def from_job_file(cls, job_file: dict[str, Any]) -> "Start":
        return cls(**job_file.get(_KEY, {}))

    def to_json(self) -> dict[str, Any]:
        return {_KEY: asdict(self)} if self.scores else {}


def score_start(session: Session, evaluation: str) -> Start:
    """Every worker must call it."""
    if not (session.inference and session.config.training.eval_on_start):
        return Start()
    try:
        scores = flat_scores(session.inference.evaluate().metrics)
    except (UserError, ArithmeticError) as error:  # A score may be undefined for a model that knows nothing.
        logger.info("The starting model could not be scored. %s", error)
        return Start()
    console.show_scores(scores, "Before training")
    replies = write_replies(session, choose_questions(session))
    return Start(
        evaluation, {name: float(value) for name, value in scores.items() if name != "examples"}, replies
    )


def compare_replies(session: Session, start: Start) -> list[dict[str, Any]]:
    """The report's rows. Every worker must call it."""
    questions = choose_questions(session)
    after = write_replies(session, questions)
    before = start.replies if len(start.replies) == len(after) else [None] * len(after)
    return [
        {"prompt": question.prompt, "expected": question.expected, "before": old, "after": new}
        for question, old, new in zip(questions, before, after, strict=False)
    ]


def _find_loss_changes(start: Start, scores: dict[str, Any], lines: list[dict[str, Any]]) -> dict[str, Any]:
    changes = {}
    if "loss" in start.scores and "loss" in scores:
        changes["evaluation loss"] = (start.scores["loss"], scores["loss"])
    losses = [line["loss"] for line in lines if is_finite(line["loss"])]
    if len(losses) > 1:
        changes["training loss"] = (losses[0], statistics.fmean(losses[-max(1, len(losses) // 10) :]))
    return changes


def _has_halved_its_mistakes(start: Start, scores: dict[str, Any]) -> bool:
    """A classifier may choose well long before it is confident, while its loss is still high."""
    name = next((name for name in ("f1", "accuracy") if name in start.scores and name in scores), None)
    return name is not None and 1 - scores[name] <= (1 - start.scores[name]) / 2


def warn_if_barely_learnt(
    session: Session, start: Start, scores: dict[str, Any], lines: list[dict[str, Any]]
) -> list[str]:
    """Returns the warning too, for the report."""
    has_new_head = any(path.startswith("heads.") for path in session.weights.new)
    changes = _find_loss_changes(start, scores, lines)
    # Without a new head, the training loss falls by less than it varies from step to step.
    can_judge = "evaluation loss" in changes or (has_new_head and changes and not session.rollouts)
    share = _SHARE_LEFT_OF_A_NEW_HEAD if has_new_head else _SHARE_LEFT
    if not can_judge or not all(0 < share * first < last for first, last in changes.values()):
        return []
    if _has_halved_its_mistakes(start, scores):
        return []
    name, (first, last) = next(iter(changes.items()))
    warning = (
        f"The model has barely learnt: its {name} went from {first:.3g} to {last:.3g}. The learning rate of "
        f"{session.config.optimizer.learning_rate:g} may not suit it, or the run may be too short. To get a "
        "better rate, run the mode find_lr on this run's config.gin."
    )
    logger.warning("%s", warning)
    return [warning]
