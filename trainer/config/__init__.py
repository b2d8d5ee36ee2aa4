"""The settings of a job, and how gin files and bindings become them."""

from trainer.config.scopes import Checkpoints, Config, Data, Generation, Hardware, Model, Optimizer, Training

__all__ = ["Checkpoints", "Config", "Data", "Generation", "Hardware", "Model", "Optimizer", "Training"]
