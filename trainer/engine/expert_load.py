"""What a step logs about a mixture of experts. Each expert's count travels as a measure of its own."""

from trainer.models.spec import ModelSpec
from trainer.tasks.base import MEASURE, Task
from trainer.tasks.parts import GradCache, PretrainedHead, get_part

EXPERT_LOAD = f"{MEASURE}expert_load/"
BALANCE_LOSS = f"{MEASURE}balance_loss"


def balances_experts(spec: ModelSpec) -> bool:
    """As in transformers, only a language model has the load-balancing loss."""
    return bool(spec.body.experts and spec.body.experts.balance_weight and "language" in spec.heads)


def expert_terms(task: Task) -> dict[str, float]:
    """The terms that a training step adds to the task's own, each with a denominator of 1."""
    experts = task.encoder.spec.body.experts
    if not experts or isinstance(task, GradCache) or task.config.model.keras_model:
        return {}
    spec = task.source.architecture(get_part(task, PretrainedHead).head()).spec
    loads = [f"{EXPERT_LOAD}{expert}" for expert in range(experts.count)]
    return dict.fromkeys(loads + [BALANCE_LOSS] * balances_experts(spec), 1.0)


def summarise_load(terms: dict[str, float]) -> dict[str, float]:
    """Replaces the counts with the highest and the lowest, as multiples of an even share."""
    counts = [value for term, value in terms.items() if term.startswith(EXPERT_LOAD)]
    others = {term: value for term, value in terms.items() if not term.startswith(EXPERT_LOAD)}
    if not sum(counts):
        return others
    mean = sum(counts) / len(counts)
    return others | {
        f"{MEASURE}expert_load_max": max(counts) / mean,
        f"{MEASURE}expert_load_min": min(counts) / mean,
    }
