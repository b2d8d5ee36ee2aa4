"""A trained model and one file, set up for eval or predict."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from trainer.commands import revisions
from trainer.commands.workspace import Workspace
from trainer.engine.inference import Inference
from trainer.errors import UserError
from trainer.monitoring import console
from trainer.planning.kernel_choice import choose_kernels
from trainer.planning.planner import Planner, Target, row_widths
from trainer.runs import summary
from trainer.runs.guidance import with_guidance
from trainer.runs.job import inference_job

logger = logging.getLogger("trainer")
Result = TypeVar("Result")


def infer(space: Workspace, split: str, work: Callable[[Inference], Result]) -> tuple[Result, dict[str, str]]:
    """The result of `work`, tried again with fewer rows if memory runs out, and the start-up summary."""
    config = space.config
    runtime = space.runtime
    with space.together():
        config.required(f"Data.{split}")
    pinned = revisions.pin(space)
    with space.together():
        job, dataset = inference_job(pinned.config, split)
    dataset = with_guidance(job, dataset, runtime)
    widths = row_widths(job.task, dataset)
    target = Target.of(runtime, config)
    outline = job.outline(runtime.precision)
    choice = choose_kernels(config, outline.spec, runtime)
    planner = Planner(job.task, outline, dataset.split, widths, target, choice.kernels)
    plan = planner.plan()
    model, _ = job.on_devices(runtime, plan)
    model.operations = choice.operations()
    while True:
        inference = Inference(job.task, model, dataset, runtime, plan)
        overview = summary.of_inference(job, model, runtime, dataset, inference.feeder)
        overview["Kernels"] = choice.describe()
        overview |= summary.sharding_line(planner, plan)
        console.show_summary(overview)
        space.status.update(**summary.layout_status(runtime, plan))
        try:
            with console.Progress(split.capitalize(), 0, inference.feeder.order.steps_per_epoch) as progress:
                inference.after_batch = progress.count
                return work(inference), overview
        except tf.errors.ResourceExhaustedError as error:
            if runtime.workers > 1:
                raise UserError("A device ran out of memory. Lower Training.micro_batch_size.") from error
        plan = planner.smaller(plan, inference.feeder.most_rows())
        logger.warning(
            "The device ran out of memory. Starting again with %d rows at once.", plan.micro_batch_size
        )
