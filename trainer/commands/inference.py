"""What eval and predict share: loading the model and the data, and running one over the other."""

from collections.abc import Callable
from typing import TypeVar

from trainer.engine.inference import Inference
from trainer.jobs import summary
from trainer.jobs.frozen_scores import with_frozen_scores
from trainer.jobs.job import inference_job
from trainer.jobs.placement import PlacedModel
from trainer.jobs.reward_models import connect_rewards
from trainer.monitoring import console
from trainer.outputs import results
from trainer.outputs.workspace import Workspace
from trainer.planning.planner import row_widths
from trainer.training.revisions import pin_revisions

Result = TypeVar("Result")


def infer(space: Workspace, split: str, work: Callable[[Inference], Result]) -> tuple[Result, dict[str, str]]:
    """Returns the result of `work` and the start-up summary. If memory runs out, `work` is retried."""
    config = space.config
    runtime = space.runtime
    with space.sharing_user_errors():
        config.required(f"Data.{split}")
    pinned = pin_revisions(space, split)
    with space.sharing_user_errors():
        job, dataset = inference_job(pinned, split)
    if split == "eval":
        results.record_evaluation_data(space, dataset)
    dataset = with_frozen_scores(job, dataset, runtime)
    reserved = connect_rewards(job, runtime) if split == "eval" else 0
    placed = PlacedModel(job, runtime, dataset.split, row_widths(job.task, dataset), reserved_bytes=reserved)

    def attempt(is_retry: bool) -> tuple[Result, dict[str, str]]:
        inference = placed.inference_on(dataset)
        overview = summary.describe_inference(placed, inference.loader)
        if not is_retry:
            console.show_summary(overview)
        space.status.update(**summary.layout_status(runtime, placed.plan))
        with console.Progress(split.capitalize(), 0, inference.loader.order.steps_per_epoch) as progress:
            inference.after_batch = progress.count
            return work(inference), overview

    return placed.retry_on_oom(attempt)
