"""--mode=predict: writes a line of predictions.jsonl for each row of Data.predict."""

import logging
from typing import Any

from trainer.commands.inference import infer
from trainer.config import Config
from trainer.engine.inference import Inference
from trainer.monitoring.metrics_writer import json_line
from trainer.outputs.workspace import workspace
from trainer.storage import output_names as names

logger = logging.getLogger("trainer")


def run(config: Config) -> dict[str, Any]:
    with workspace(config, "predict") as space:
        path = space.path(names.PREDICTIONS)

        def write(inference: Inference) -> int:
            if not space.manifest:  # Every worker takes part, but only the chief writes.
                return sum(1 for _ in inference.predictions())
            count = 0
            with space.manifest.writing(names.PREDICTIONS) as staged, staged.open("w") as file:
                for prediction in inference.predictions():
                    count += 1
                    file.write(json_line(prediction))
            return count

        count, _ = infer(space, "predict", write)
        logger.info("Wrote %s predictions to %s", f"{count:,}", path)
        return {"examples": count, "path": path}
