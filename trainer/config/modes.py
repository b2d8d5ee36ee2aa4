"""The values of --mode."""

MODES = ("train", "eval", "predict", "export", "plan", "find_lr", "check")  # those that run a model
COMPARE = "compare"
