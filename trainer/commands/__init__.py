"""A file a mode. They import TensorFlow, so they are loaded only once the config is known to be sound."""

import importlib
from typing import Any

from trainer.commands.home import with_home_expanded
from trainer.config import Config
from trainer.errors import UserError, suggestion
from trainer.runtime import environment

MODES = ("train", "eval", "predict", "export", "plan", "find_lr")
_MODULES = {"eval": "evaluate"}


def run(config: Config, mode: str = "train") -> dict[str, Any]:
    """Runs a job and returns its result: the scores for train and eval, the plan for plan, and so on."""
    if mode not in MODES:
        raise UserError(f"--mode is {mode!r}, which is no mode. {suggestion(mode, MODES)}")
    config = with_home_expanded(config)
    if config.model.adapter and not config.model.name:
        raise UserError("Model.adapter needs its base model. Set Model.name too.")
    config.required("Model.name")
    if mode != "plan":
        config.required("Run.output_dir")
    environment.prepare(config.hardware)
    from trainer.planning import kernel_check

    hardware = config.hardware
    plans_for_absent_card = mode == "plan" and (hardware.device or hardware.memory_gb)
    if mode != "export" and not plans_for_absent_card:
        kernel_check.verdict(hardware)  # now, before any mode takes the cards' memory
    return importlib.import_module(f"{__name__}.{_MODULES.get(mode, mode)}").run(config)
