"""What the first release did not record in an output folder: its ledger, and a run's own scores.

A ledger that has been damaged or deleted is made again in the same way.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path

from trainer import storage
from trainer.hub.adapters.reading import NOTES as ADAPTER_NOTES
from trainer.hub.pretrained import NOTES_KEY
from trainer.monitoring.metrics_writer import read_json, read_lines

Ledger = dict[str, dict[str, storage.Checksum]]

# The files that every such export has. The last is its weights, unless they are under other names.
_ALWAYS = {
    "model": ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"),
    "adapter": ("adapter_config.json", ADAPTER_NOTES, "adapter_model.safetensors"),
}
_SOMETIMES = ("generation_config.json", "chat_template.jinja", "model.safetensors.index.json")
_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?|adapter_model|trainer_weights)\.safetensors")
_CARD = "README.md"
_LINE_OF_A_CARD = re.compile(
    r"|---|(base_model|library_name|pipeline_tag|tags):.*|- tf-trainer|# .* for .*|This model .* tf-trainer\."
    r"|## (Notes|Data|Scores|Scores by class|Settings)|- .*`|- No Hugging Face class .*"
    r"|\|.*\||These are the first .*"
)


def complete_ledger(
    folder: str, recorded: Ledger | None, is_training_run: bool, is_well_formed: Callable[[str], bool]
) -> Ledger:
    """The ledger of a folder that this trainer has used. Nothing is written."""
    if recorded is None:
        recorded = {name: {} for name in _find_outputs(folder, is_training_run)}
    # A later release may have listed the first one's model, but with none of its files.
    unlisted = [name for name in _ALWAYS if recorded.get(name) == {}]
    return recorded | {name: _list_export(folder, name, is_well_formed) for name in unlisted}


def _read_text(*parts: str) -> str:
    try:
        return storage.read_bytes(storage.join(*parts)).decode(errors="replace")
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return ""


def _find_outputs(folder: str, is_training_run: bool) -> list[str]:
    """Each is known by a file within it. A training run's model may have lost that file."""
    signs = {
        "predictions.jsonl": "predictions.jsonl",
        "adapter": f"adapter/{ADAPTER_NOTES}",
        "saved_model/1": "saved_model/1/saved_model.pb",
    }
    for version in storage.list_names(storage.join(folder, "saved_model")):
        signs.setdefault(f"saved_model/{version}", f"saved_model/{version}/assets.extra/tf_trainer.json")
    found = [name for name, sign in signs.items() if storage.exists(storage.join(folder, sign))]
    has_notes = f'"{NOTES_KEY}"' in _read_text(folder, "model/config.json")
    if has_notes or (is_training_run and storage.is_folder(storage.join(folder, "model"))):
        found.append("model")
    return found


def _list_export(
    folder: str, export: str, is_well_formed: Callable[[str], bool]
) -> dict[str, storage.Checksum]:
    """Nothing shows whether a small file has been edited, so its checksum stays unknown."""
    path = storage.join(folder, export)
    present = storage.list_names(path)
    *names, usual_weights = _ALWAYS[export]
    names += [name for name in _SOMETIMES if name in present]
    # A card with a line that we never write is the user's own, and is left out.
    if _CARD in present and all(map(_LINE_OF_A_CARD.fullmatch, _read_text(path, _CARD).splitlines())):
        names.append(_CARD)
    files = dict.fromkeys(names, storage.UNKNOWN_CHECKSUM)
    for name in list(filter(_WEIGHTS.fullmatch, present)) or [usual_weights]:
        weights = storage.join(path, name)
        files[name] = storage.checksum(weights) if is_well_formed(weights) else storage.UNKNOWN_CHECKSUM
    return files


def write_training_scores(local: Path) -> None:
    """A training run kept them only in eval.json, which a later evaluation may have replaced."""
    target = local / "training_scores.json"
    if target.exists() or read_json(local / "status.json").get("state") != "finished":
        return
    logged = [line.get("eval_loss") for line in read_lines(local / "metrics.jsonl")]
    loss = read_json(local / "eval.json").get("loss")
    # A run with evaluation data always scores its last step.
    if loss is None or not logged or logged[-1] is None:
        return
    if any(math.isclose(loss, each, rel_tol=1e-5) for each in logged if each is not None):
        storage.upload(local / "eval.json", str(target))
