"""--mode=predict: writes a line of predictions.jsonl for each row of Data.predict."""

import contextlib
import logging
from typing import Any

from trainer import storage
from trainer.commands.trained import infer
from trainer.commands.workspace import workspace
from trainer.config import Config
from trainer.engine.inference import Inference
from trainer.engine.journal import json_line

logger = logging.getLogger("trainer")


def run(config: Config) -> dict[str, Any]:
    with workspace(config, "predict") as space:
        path = space.path("predictions.jsonl")

        def write(inference: Inference) -> int:
            count = 0
            with contextlib.ExitStack() as stack:
                file = space.folder and stack.enter_context(
                    stack.enter_context(storage.writing(path)).open("w")
                )
                for prediction in inference.predictions():
                    count += 1
                    if file:
                        file.write(json_line(prediction))
            return count

        count, _ = infer(space, "predict", write)
        logger.info("Wrote %s predictions to %s", f"{count:,}", path)
        return {"examples": count, "path": path}
