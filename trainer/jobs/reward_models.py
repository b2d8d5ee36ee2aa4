"""Puts a job's reward models on its devices, beside the model that it trains or evaluates."""

from dataclasses import replace
from typing import Any

from trainer.config import Config
from trainer.data.readers import in_memory
from trainer.data.split import Split
from trainer.errors import RewardError, UserError
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel, plan_model
from trainer.jobs.prediction_data import dataset_to_predict
from trainer.planning.planner import Target
from trainer.runtime.devices import Runtime
from trainer.tasks.parts import get_part
from trainer.tasks.rollouts import Rollouts

_INPUTS = "the completions"  # their name in error messages
_ROWS_AT_ONCE = 4  # The memory for these is not available to the model that trains.


def open_reward_job(name: str, config: Config) -> Job:
    # XLA would compile again for the lengths of each step's completions.
    hardware = replace(config.hardware, xla=False, static_shapes=None, sharding="auto")
    settings = {
        "Run.task": "reward_model",
        "Model.name": name,
        "Data.predict": _INPUTS,
        "Training.batch_size": config.training.batch_size,
        "Training.micro_batch_size": _ROWS_AT_ONCE,
    }
    try:
        own = Config(hardware=hardware).with_parameters(settings)
        return Job(own, "predict", is_frozen=True)
    except UserError as error:
        reason = str(error).replace("Model.name", "GRPO.rewards")
        raise UserError(f"The reward model {name} (GRPO.rewards) cannot be used: {reason}") from error


def _open_for_policy(name: str, policy: Job) -> Job:
    """A chat model from elsewhere is shown the conversation that the policy saw. Ours know their format."""
    job = open_reward_job(name, policy.config)
    is_foreign_chat_model = "as_chat" not in job.source.notes and job.task.encoder.tokenizer.chat_template
    if is_foreign_chat_model and get_part(policy.task, Rollouts).wraps_prompts_as_chat:
        return Job(job.config.with_parameters({"Data.as_chat": True}), "predict", is_frozen=True)
    return job


class _RewardModel:
    def __init__(self, job: Job, runtime: Runtime) -> None:
        if runtime.kind == "TPU":
            raise UserError("A reward model cannot run on a TPU. Use reward functions in GRPO.rewards.")
        self.placed = PlacedModel(job, runtime, Split("predict", ""), {"tokens": job.task.encoder.max_length})

    def __call__(self, records: list[dict[str, Any]]) -> list[float]:
        """Every worker must call it."""
        tables = {_INPUTS: in_memory.rows_of(records, _INPUTS, None)}
        try:
            with in_memory.as_tables(tables):
                dataset = dataset_to_predict(self.placed.task, _INPUTS)
                return [line["label"] for line in self.placed.inference_on(dataset).predictions()]
        except UserError as error:
            raise RewardError(f"The reward model {self.placed.job.source.name} failed: {error}") from error


def planned_reward_bytes(job: Job, target: Target) -> int:
    """What `connect_rewards` would take on each of these devices."""
    total = 0
    for name in get_part(job.task, Rollouts).reward_models():
        own = open_reward_job(name, job.config)
        widths = {"tokens": own.task.encoder.max_length}
        planner, _ = plan_model(own, own.task, Split("predict", ""), widths, target)
        total += planner.plan().footprint.total
    return total


def connect_rewards(job: Job, runtime: Runtime) -> int:
    """Readies the task's rewards, if it has any. Returns the bytes that they take on each device."""
    task = get_part(job.task, Rollouts)
    models = {name: _RewardModel(_open_for_policy(name, job), runtime) for name in task.reward_models()}
    task.connect_rewards(runtime.hosts, dict(models))
    return sum(model.placed.plan.footprint.total for model in models.values())
