"""Which levels of sharding a job may use: "none" is DDP, "optimizer" is ZeRO-1, and "full" is FSDP."""

from trainer.config import Config
from trainer.errors import UserError

LEVELS = ("none", "optimizer", "full")


def allowed_levels(config: Config, replicas: int, training: bool) -> tuple[str, ...]:
    """Returns the levels from least to most sharded. The planner takes the first that fits in memory."""
    wanted = config.hardware.sharding
    needs_whole_matrices = training and config.optimizer.name == "adafactor"
    if needs_whole_matrices and wanted in ("optimizer", "full"):
        raise UserError(
            f'Hardware.sharding is "{wanted}", but Adafactor needs whole matrices. '
            'Set Optimizer.name="adamw", or Hardware.sharding="none".'
        )
    if replicas == 1 or needs_whole_matrices:
        return ("none",)
    useful = LEVELS if training else ("none", "full")
    if wanted == "auto":
        return useful
    return (wanted if wanted in useful else "none",)


def why_no_choice(config: Config, replicas: int, training: bool) -> str:
    """Explains why `allowed_levels` returned only one level."""
    wanted = config.hardware.sharding
    if replicas == 1 and wanted != "none":
        return "there is one device"
    if wanted == "auto":
        return "Adafactor needs whole matrices"
    if wanted == "optimizer" and not training:
        return "this mode has no optimizer"
    return "as set by Hardware.sharding"
