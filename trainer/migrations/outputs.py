"""Makes what earlier releases did not record in an output folder: a full manifest, and training's scores.

The first release had no manifest, and the second listed only exports and predictions, so their files are
recognised by their content. That also rebuilds a manifest that is damaged, deleted or out of date.
"""

import json
import math
import re
from pathlib import Path

from trainer import storage
from trainer.checkpoints.format import MARKER, SHARD
from trainer.hub.adapters.reading import NOTES as ADAPTER_NOTES
from trainer.hub.pretrained import NOTES_KEY
from trainer.monitoring.metrics_writer import read_json, read_lines
from trainer.storage import Checksums
from trainer.storage.output_names import CHANGING, CONFIGS, OWN_EVENTS
from trainer.storage.tensor_files import is_well_formed

Entries = dict[str, Checksums]  # For each output, the checksums of its files as we wrote them.

# What the start of each file holds if we wrote it. These prove it even in a folder that no job has used.
_STRONG_SIGNATURES = {
    "job.json": (b'"format"', b'"identity"', b'"Model.name"'),
    "status.json": (b'"format"', b'"state"', b'"resumed_from"', b'"packed"'),
    "metrics.jsonl": (b'"step"', b'"real_token_share"'),
    "plan.json": (b'"format"', b'"accumulation_steps"', b'"row_lengths"'),
    ".trainer-wrote.json": (b'"format"', b'"wrote"'),
    ".lease": (b'"token"', b'"holder"', b'"seconds"'),
}
# The others are less distinctive, or are of files that people copy into folders of their own.
SIGNATURES = {
    **_STRONG_SIGNATURES,
    **dict.fromkeys(
        CONFIGS, (b"Run.output_dir = ", b"\nRun.profile_steps = ", b"\nHardware.tpu_wait_minutes = ")
    ),
    **dict.fromkeys(("eval.json", "training_scores.json"), (b'{\n  "examples": ',)),
    "report.html": (b"<!DOCTYPE html>", b"\"default-src 'none'; style-src 'unsafe-inline'\"", b"--page: "),
    "find_lr.json": (b'{\n  "learning_rate": ', b'"rates"'),
    "find_lr.svg": (b"<title>Loss by learning rate</title>",),
    "check.json": (b'"format"', b'"first_disagreement"', b'"tolerances"'),
}
_EXPORT = re.compile(r"(model|adapter|predictions\.jsonl|saved_model/\S+)( \(replaced\))?")

# The files that every export of this kind has. The last is its weights, unless they are under other names.
_REQUIRED_FILES = {
    "model": ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"),
    "adapter": ("adapter_config.json", ADAPTER_NOTES, "adapter_model.safetensors"),
}
_OPTIONAL_FILES = ("generation_config.json", "chat_template.jinja", "model.safetensors.index.json")
_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?|adapter_model|trainer_weights)\.safetensors")
_CARD = "README.md"
_LINE_OF_A_CARD = re.compile(
    r"|---|(base_model|library_name|pipeline_tag|tags):.*|- tf-trainer|# .* for .*|This model .* tf-trainer\."
    r"|## (Notes|Data|Scores|Scores by class|Settings)|- .*`|- No Hugging Face class .*"
    r"|\|.*\||These are the first .*"
)


def rebuild_manifest(folder: str, listing: list[str], stored: Entries | None) -> tuple[bool, Entries]:
    """Returns whether a job has used the folder, and the entries for our files in it. Writes nothing."""
    candidates = [name for name in (*SIGNATURES, ".lock") if name in listing]
    heads = {name: storage.read_head(storage.join(folder, name)) for name in candidates}
    signed = {name for name in heads if has_signature(name, heads[name] or b"")}
    status = heads["status.json"] if "status.json" in signed else None
    is_training_run = "job.json" in signed or b'"total_steps"' in (status or b"")
    # A job that was killed at once has left only its lease, or its lock and its config.
    was_claimed = ".lease" in signed or (".lock" in listing and "config.gin" in signed)
    is_used = is_training_run or status is not None or was_claimed

    entries: Entries = {}
    for name, head in heads.items():
        if name in signed:
            is_ours = is_used or name in _STRONG_SIGNATURES
        elif name == ".lock":
            is_ours = head == b""
        else:
            is_ours = is_used and head is not None and _is_cut_short(name, head, is_training_run)
        if is_ours:
            path = storage.join(folder, name)
            entries[name] = {} if name in (*CHANGING, *CONFIGS) else {name: storage.checksum(path)}
    if is_training_run:
        entries |= {name: {} for name in ("job.json", "metrics.jsonl") if name not in listing}
    for name in ("checkpoints", "tensorboard"):
        if is_training_run or (name in listing and _has_only_our_files(folder, name, is_used)):
            entries[name] = {}

    if not is_used:  # A copy of an export is in nobody's way, and training itself refuses to replace it.
        exports: Entries = {"model": {}} if "model" in listing and _has_our_notes(folder) else {}
    elif stored is None:
        exports = {name: {} for name in _find_exports(folder, is_training_run)}
    else:
        exports = {name: files for name, files in stored.items() if _EXPORT.fullmatch(name)}
    # The second release may have listed the first one's model, but with none of its files.
    unlisted = [name for name in _REQUIRED_FILES if exports.get(name) == {}]
    exports |= {name: _list_export(folder, name) for name in unlisted}
    return is_used, entries | exports


def has_signature(name: str, head: bytes) -> bool:
    return name in SIGNATURES and all(words in head for words in SIGNATURES[name])


def _is_json(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return False
    return True


def _is_cut_short(name: str, head: bytes, is_training_run: bool) -> bool:
    """Whether a file of ours has lost its signature to a kill or a full disk."""
    if name == "metrics.jsonl" and head.startswith(b'{"step": ') and b"\n" not in head:
        return is_training_run
    if name in ("status.json", "job.json") and not _is_json(head):
        return is_training_run
    if name == ".trainer-wrote.json" and not _is_json(head):
        return True
    return not head.strip(b"\0")


def _has_only_our_files(folder: str, name: str, is_used: bool) -> bool:
    """For checkpoints/ and tensorboard/ in a folder that shows no other sign of a training run."""

    def is_ours(file: str) -> bool:
        if name == "tensorboard":
            return bool(OWN_EVENTS.fullmatch(file)) and "brain.Event:2" in _read_text(folder, name, file)
        step, _, base = file.rpartition("/")
        if SHARD.fullmatch(base) and is_used:  # On gs:// a first save may arrive before job.json does.
            return True
        if not (SHARD.fullmatch(base) or base == MARKER):
            return False
        marker = _read_text(folder, name, step, MARKER)
        return '"format_version"' in marker and '"pinned"' in marker

    files = [file for file in storage.list_files(storage.join(folder, name)) if not storage.is_hidden(file)]
    return bool(files) and all(map(is_ours, files))


def _has_our_notes(folder: str) -> bool:
    return f'"{NOTES_KEY}"' in _read_text(folder, "model/config.json")


def _read_text(*parts: str) -> str:
    return (storage.read_head(storage.join(*parts)) or b"").decode(errors="replace")


def _find_exports(folder: str, is_training_run: bool) -> list[str]:
    """Recognises each export by one file in it. A training run's model counts even without that file."""
    signs = {
        "predictions.jsonl": "predictions.jsonl",
        "adapter": f"adapter/{ADAPTER_NOTES}",
        "saved_model/1": "saved_model/1/saved_model.pb",
    }
    for version in storage.list_names(storage.join(folder, "saved_model")):
        signs.setdefault(f"saved_model/{version}", f"saved_model/{version}/assets.extra/tf_trainer.json")
    found = [name for name, sign in signs.items() if storage.exists(storage.join(folder, sign))]
    if _has_our_notes(folder) or (is_training_run and storage.is_folder(storage.join(folder, "model"))):
        found.append("model")
    return found


def _list_export(folder: str, export: str) -> Checksums:
    """Nothing shows whether a small file has been edited, so its checksum stays unknown."""
    path = storage.join(folder, export)
    present = storage.list_names(path)
    *names, usual_weights = _REQUIRED_FILES[export]
    names += [name for name in _OPTIONAL_FILES if name in present]
    # A card with a line that we never write is the user's own, and is left out.
    if _CARD in present and all(map(_LINE_OF_A_CARD.fullmatch, _read_text(path, _CARD).splitlines())):
        names.append(_CARD)
    files = dict.fromkeys(names, storage.UNKNOWN_CHECKSUM)
    for name in list(filter(_WEIGHTS.fullmatch, present)) or [usual_weights]:
        weights = storage.join(path, name)
        files[name] = storage.checksum(weights) if is_well_formed(weights) else storage.UNKNOWN_CHECKSUM
    return files


def find_training_scores(local: Path) -> str | None:
    """The first release kept them only in eval.json. Returns its text, unless a later job has replaced it."""
    is_finished = read_json(local / "status.json").get("state") == "finished"
    if not is_finished or (local / "training_scores.json").exists():
        return None
    logged = [line.get("eval_loss") for line in read_lines(local / "metrics.jsonl")]
    loss = read_json(local / "eval.json").get("loss")
    # A run with evaluation data always scores its last step.
    if loss is None or not logged or logged[-1] is None:
        return None
    is_trainings = any(math.isclose(loss, each, rel_tol=1e-5) for each in logged if each is not None)
    return (local / "eval.json").read_text() if is_trainings else None
