"""--mode=eval: scores Model.name on Data.eval."""

from typing import Any

from trainer.commands.inference import infer
from trainer.config import Config
from trainer.engine.inference import Inference
from trainer.outputs import results
from trainer.outputs.workspace import workspace


def run(config: Config) -> dict[str, Any]:
    with workspace(config, "eval") as space:
        scores, overview = infer(space, "eval", Inference.evaluate)
        results.write_scores(space, scores)
        if space.status.folder:  # Otherwise the folder holds a training run, whose report must stay.
            results.write_report(space, results.describe_run(overview, scores))
        return scores.metrics
