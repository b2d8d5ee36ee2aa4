"""What in a config may date from an earlier release: its task's methods, and a ~ in its output folder."""

import logging
import os
from typing import Any

from trainer.errors import UserError

logger = logging.getLogger("trainer")

_RENAMED = {
    "survey": "Setup.scan",
    "merged_survey": "Setup.merge_scans",
    "settle": "Setup.setup",
    "settings": "Setup.encoding_settings",
    "from_losses": "PretrainedHead.metrics_from_losses",
    "augment": "Batching.collate",
    "most_picks": "Batching.max_label_positions",
    "examples_a_record": "Batching.examples_per_record",
    "texts_an_example": "Batching.texts_per_example",
    "table_losses": "GradCache.contrastive_losses",
    "guide_model": "FrozenModel.frozen_model",
    "chunks": "WholeFile.encode_file",
    "usual_length": "Task.default_max_length",
}


def refuse_renamed_methods(task: Any) -> None:
    """A method under its released name would never be called."""
    if renamed := [f"{old} is now trainer.{new}" for old, new in _RENAMED.items() if hasattr(task, old)]:
        raise UserError(f"Update your task, as CHANGELOG.md describes: {'; '.join(renamed)}.")


def _has_checkpoints(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, "checkpoints"))


def find_misplaced_run(written: str, expanded: str) -> str | None:
    """The first release did not expand the ~, and so made a folder of that name."""
    if not _has_checkpoints(written) or _has_checkpoints(expanded):
        return None
    folder = os.path.abspath(written)
    logger.warning(
        "An earlier release took the ~ for a folder's name, so this run stays in %s. Move it to %s.",
        folder,
        expanded,
    )
    return folder
