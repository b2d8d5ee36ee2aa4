"""The names that the modes write in an output folder."""

import re

JOB_FILE = "job.json"  # marks a training run's folder
STATUS = "status.json"
CONFIG = "config.gin"
SCORES = "eval.json"  # the latest evaluation, by any mode
TRAINING_SCORES = "training_scores.json"
METRICS = "metrics.jsonl"
REPORT = "report.html"
PLAN = "plan.json"
CHECK = "check.json"
PREDICTIONS = "predictions.jsonl"
MODEL = "model"
ADAPTER = "adapter"  # written only by LoRA runs
SAVED_MODELS = "saved_model"  # a folder for each version
SAVED_MODEL = f"{SAVED_MODELS}/1"  # in the lists below, it stands for the job's own version
CHECKPOINTS = "checkpoints"
BACKUPS = "backups"  # copies of edited outputs, made before they are replaced
TENSORBOARD = "tensorboard"
MANIFEST = ".trainer-wrote.json"
LOCK = ".lock"
LEASE = ".lease"
# Our event files are named by nanoseconds and a process id. Other programs use seconds and a host's name.
OWN_EVENTS = re.compile(r"events\.out\.tfevents\.\d{19}\.\d+")

FOLDERS = (MODEL, ADAPTER, SAVED_MODEL, CHECKPOINTS, TENSORBOARD)
ALWAYS_OURS = (STATUS, MANIFEST, LOCK, LEASE)
TRAINING_STATE = (JOB_FILE, METRICS, CHECKPOINTS, TENSORBOARD)
CHANGING = (*ALWAYS_OURS, *TRAINING_STATE)  # These change too often for the manifest to hold their checksums.
_RESULTS = {
    "train": (JOB_FILE, METRICS, TENSORBOARD, CHECKPOINTS, MODEL, SCORES, TRAINING_SCORES, REPORT),
    "eval": (SCORES, TRAINING_SCORES, REPORT),
    "predict": (PREDICTIONS,),
    "export": (SAVED_MODEL,),
    "plan": (PLAN,),
    "find_lr": ("find_lr.json", "find_lr.svg"),
    "check": (CHECK,),
}


def saved_model(version: int) -> str:
    return f"{SAVED_MODELS}/{version}"


def is_folder(name: str) -> bool:
    return name in FOLDERS or name.startswith(f"{SAVED_MODELS}/")


def config_of(mode: str) -> str:
    """The name of a mode's config in a training run's folder, where config.gin belongs to training."""
    return CONFIG if mode == "train" else f"config-{mode}.gin"


def written_by(mode: str) -> list[str]:
    if mode == "plan":
        return [*_RESULTS[mode], MANIFEST, LOCK, LEASE]
    return list(dict.fromkeys([*_RESULTS[mode], CONFIG, config_of(mode), *ALWAYS_OURS]))


CONFIGS = [config_of(mode) for mode in _RESULTS]
NAMES = sorted({name for mode in _RESULTS for name in written_by(mode)})


def is_live(name: str) -> bool:
    """Whether a file is among the small ones that a gs:// run keeps on the local disk."""
    folder, _, within = name.partition("/")
    if folder == TENSORBOARD:
        return bool(OWN_EVENTS.fullmatch(within))
    return name in NAMES and name not in (PREDICTIONS, *FOLDERS)
