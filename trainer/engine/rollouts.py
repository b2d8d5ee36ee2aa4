"""The source of training batches for a task that learns from the model's own samples."""

from dataclasses import replace
from typing import Any

from trainer.engine.data_loader import DataLoader, HostBatch
from trainer.engine.inference import Inference
from trainer.tasks.parts import get_part
from trainer.tasks.rollouts import Rollouts, TrainerProgress


class RolloutSource:
    """`sampler` runs the model that is being trained, over the same prompts that `loader` draws."""

    def __init__(self, loader: DataLoader, sampler: Inference) -> None:
        self.loader = loader
        self.sampler = sampler
        self.task = get_part(loader.task, Rollouts)
        self.latest_samples: list[dict[str, Any]] = []

    def load_batch(self, step: int, total_steps: int) -> HostBatch:
        """Call it once the step before has been queued, on every worker."""
        prompts = self.loader.draw(step)
        sampled = self.sampler.run_batch(step)
        scored = self.task.score_rollouts(prompts, sampled, TrainerProgress(step - 1, total_steps))
        self.task.progress = TrainerProgress(step, total_steps)
        self.latest_samples = scored.samples
        return replace(self.loader.lay_out(step, scored.examples, len(prompts)), metrics=scored.metrics)
