"""Precomputes a frozen teacher's or reference model's scores, and caches them beside the tokens."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data import cache
from trainer.data.cache import TokenCache
from trainer.data.dataset import Dataset
from trainer.data.examples import Examples
from trainer.engine.inference import Inference, Inferred
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel
from trainer.models.batch import Batch
from trainer.monitoring import console
from trainer.planning.planner import row_widths
from trainer.runtime.devices import Runtime
from trainer.storage import checksums
from trainer.storage.scratch import scratch_folder
from trainer.tasks.parts import FrozenModel, get_part
from trainer.tracing.gradient_registry import collect_models

logger = logging.getLogger("trainer")

_OWN_STREAMS = {"tokens": "tokens", "examples": "examples"}
_FROZEN_STREAMS = {"frozen": "tokens", "examples": "examples"}


class _FrozenInference(Inference):
    def infer(self, batch: Batch) -> Inferred:
        outputs = get_part(self.task, FrozenModel).frozen_outputs(self.model, batch)
        self.new_fields = list(outputs)
        return Inferred(outputs, {})

    def scores(self, streams: TokenCache) -> Iterator[Examples]:
        """The new fields, laid out as in the cache that they will join."""
        for batch, inferred in self.run_batches():
            examples = batch.placement.collect(inferred.outputs)
            fields = {name: examples[name] for name in self.new_fields}
            if not all(np.isfinite(values).all() for values in fields.values()):
                raise UserError(
                    f"The frozen model's scores for {self.dataset.split.path} are not finite. "
                    'Check its weights, or use Hardware.precision="bfloat16" or "float32".'
                )
            yield Examples(fields, streams.take(examples["examples/index"]).lengths)


def _score(job: Job, frozen: Job, dataset: Dataset, runtime: Runtime, folder: Path) -> dict[str, Any]:
    whole = dataset.examples.only(None)
    read = whole.with_streams(_FROZEN_STREAMS if "frozen" in whole.streams else _OWN_STREAMS)
    dataset = replace(dataset, examples=read, split=replace(dataset.split, name="eval"))
    placed = PlacedModel(frozen, runtime, dataset.split, row_widths(job.task, dataset), job.task)
    logger.info("Scoring %s with %s", dataset.split.path, frozen.source.name)

    def attempt(is_retry: bool) -> dict[str, Any]:
        inference = placed.inference_on(dataset, _FrozenInference)
        assert isinstance(inference, _FrozenInference)
        with console.Progress("Scoring", 0, inference.loader.order.steps_per_epoch) as progress:
            inference.after_batch = progress.count
            return cache.write_examples(folder, inference.scores(whole.with_streams(_OWN_STREAMS)))

    return placed.retry_on_oom(attempt)


def _is_cached_everywhere(root: Path, key: list[Any], runtime: Runtime) -> bool:
    own = [cache.is_cached(root, key), checksums.digest(key)]
    cached, keys = zip(*runtime.hosts.all_gather(own), strict=True)
    if len(set(keys)) > 1:
        raise UserError(
            "The workers differ in their data or frozen model. Give all the same command and files."
        )
    return all(cached)


def with_frozen_scores(job: Job, dataset: Dataset, runtime: Runtime) -> Dataset:
    """Adds the frozen model's scores to the dataset, if the task needs any. Every worker must call it."""
    frozen = job.frozen
    is_needed = get_part(job.task, FrozenModel).uses_frozen_model(dataset.split)
    if "frozen" in dataset.examples.streams and not is_needed:  # These are held-out training examples.
        return replace(dataset, examples=dataset.examples.with_streams(_OWN_STREAMS))
    if frozen is None or job.teacher or not is_needed:
        return dataset
    root = job.datasets.cache_root
    key = [
        "frozen scores",
        dataset.examples.folder.name,
        frozen.source.fingerprint(),
        frozen.is_frozen,
        frozen.source.quantization is not None,
        runtime.precision,
    ]
    with scratch_folder(root) as scratch:
        layout = None
        # Score outside the cache's lock, or another worker on this host would wait for it.
        if not _is_cached_everywhere(root, key, runtime):
            layout = _score(job, frozen, dataset, runtime, scratch)
            collect_models()

        def build(folder: Path) -> dict[str, Any]:
            if layout is None:
                raise UserError(
                    f"The token cache in {root} was emptied meanwhile. Run the same command again."
                )
            for file in scratch.iterdir():
                shutil.move(file, folder)
            return layout

        scores = TokenCache(*cache.cached(root, key, build))
    return replace(dataset, examples=dataset.examples.with_streams(_OWN_STREAMS).joined(scores))
