"""The first release did not expand the ~ of Run.output_dir, and so made a folder of that name."""

import logging
import os

logger = logging.getLogger("trainer")


def _has_checkpoints(folder: str) -> bool:
    return os.path.isdir(os.path.join(folder, "checkpoints"))


def find_misplaced_run(written: str, expanded: str) -> str | None:
    if not _has_checkpoints(written) or _has_checkpoints(expanded):
        return None
    folder = os.path.abspath(written)
    logger.warning(
        "An earlier release took the ~ for a folder's name, so this run stays in %s. Move it to %s.",
        folder,
        expanded,
    )
    return folder
