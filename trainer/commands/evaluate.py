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
        if space.status.folder:
            results.write_report(space, overview, [], scores)
        else:  # The folder holds a training run, whose report and curves must stay.
            results.write_scores(space, scores)
        return scores.metrics
