"""A user's task that overrides a method under its released name would be ignored, so it is refused."""

from typing import Any

from trainer.errors import UserError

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
    if renamed := [f"{old} is now trainer.{new}" for old, new in _RENAMED.items() if hasattr(task, old)]:
        raise UserError(f"Update your task, as CHANGELOG.md describes: {'; '.join(renamed)}.")
