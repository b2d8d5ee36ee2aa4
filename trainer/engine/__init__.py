"""The step, the loop, evaluation, checkpoints and planning. It never asks which task it runs."""
