"""The names that the modes write in an output folder, and how our files are told from others'."""

from trainer.config.modes import MODES
from trainer.jobs import JOB_FILE
from trainer.monitoring.metrics_writer import OWN_EVENTS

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
ADAPTER = "adapter"  # of a LoRA run alone
SAVED_MODELS = "saved_model"  # a folder for each version
SAVED_MODEL = f"{SAVED_MODELS}/1"  # in the lists below, it stands for the job's own version
CHECKPOINTS = "checkpoints"
BACKUPS = "backups"  # of outputs that were changed, and then written again
TENSORBOARD = "tensorboard"
LEDGER = ".trainer-wrote.json"
LOCK = ".lock"
LEASE = ".lease"

FOLDERS = (MODEL, ADAPTER, SAVED_MODEL, CHECKPOINTS, TENSORBOARD)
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


def is_saved_model(name: str) -> bool:
    return name.startswith(f"{SAVED_MODELS}/")


def is_folder(name: str) -> bool:
    return name in FOLDERS or is_saved_model(name)


def config_of(mode: str) -> str:
    """Where a mode puts its config in a training run's folder."""
    return CONFIG if mode == "train" else f"config-{mode}.gin"


def written_by(mode: str) -> list[str]:
    if mode == "plan":
        return [*_RESULTS[mode], LOCK, LEASE]
    return list(dict.fromkeys([*_RESULTS[mode], CONFIG, config_of(mode), STATUS, LEDGER, LOCK, LEASE]))


NAMES = sorted({name for mode in MODES for name in written_by(mode)})

# What the start of a file holds if we wrote it. Stored folders rely on these words, so they must stay.
_CONFIG_WORDS = (b"Run.output_dir = ", b"\nRun.profile_steps = ", b"\nHardware.tpu_wait_minutes = ")
_SCORE_WORDS = (b'{\n  "examples": ',)
SIGNATURES = {
    JOB_FILE: (b'"format"', b'"identity"', b'"Model.name"'),
    STATUS: (b'"format"', b'"state"', b'"resumed_from"', b'"packed"'),
    METRICS: (b'"step"', b'"real_token_share"'),
    PLAN: (b'"format"', b'"accumulation_steps"', b'"row_lengths"'),
    SCORES: _SCORE_WORDS,
    TRAINING_SCORES: _SCORE_WORDS,
    REPORT: (b"<!DOCTYPE html>", b"content=\"default-src 'none'; style-src 'unsafe-inline'\"", b"--page: "),
    "find_lr.json": (b'{\n  "learning_rate": ', b'"rates"'),
    "find_lr.svg": (b"<title>Loss by learning rate</title>",),
    CHECK: (b'"format"', b'"first_disagreement"', b'"tolerances"'),
    LEDGER: (b'"format"', b'"wrote"'),
    LEASE: (b'"token"', b'"holder"', b'"seconds"'),
} | {config_of(mode): _CONFIG_WORDS for mode in MODES}


def is_live(name: str) -> bool:
    """Whether a file is among the small ones that a gs:// run keeps on the local disk."""
    folder, _, within = name.partition("/")
    if folder == TENSORBOARD:
        return bool(OWN_EVENTS.fullmatch(within))
    return name in SIGNATURES
