"""Writes a LoRA run's adapters and head as a folder that PEFT loads on the base model."""

from pathlib import Path
from typing import Any

from trainer.data.cache import file_digest
from trainer.hub.adapters.reading import CONFIG, NOTES, NOTES_FORMAT, PREFIX, WEIGHTS
from trainer.hub.adapters.targets import module_of, shortest_names
from trainer.hub.export import Export, write_json
from trainer.hub.files import EXTRA_WEIGHTS
from trainer.hub.weight_files import Pending, write_file

_TASK_TYPES = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
    "ForCausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "EncoderDecoderModel": "SEQ_2_SEQ_LM",
    "Model": "FEATURE_EXTRACTION",
}
_UNUSED_MODULES = ["pooler.dense"]  # which transformers' classes may have beside ours


def _saved_module(export: Export, name: str) -> str:
    """PEFT copies a head whole, and would wrap a part of it twice. A pooler lies within the body."""
    prefix = export.architecture.prefix
    return module_of(name) if prefix and name.startswith(prefix) else name.partition(".")[0]


def _heads(export: Export) -> tuple[list[str], dict[str, Pending]]:
    """The modules that differ from the base model's, and all their weights under every name."""
    weights = export.weights
    architecture = export.architecture
    paths = {name: path for name, path in export.known.items() if path.startswith("heads.")}
    changed = [
        name
        for name, path in paths.items()
        if weights.model.parameters[path].trains
        or path in weights.new
        or weights.stored.get(path) in weights.source.adapted_heads
    ]
    modules = sorted({_saved_module(export, name) for name in changed})
    paths |= {
        alias: export.known[name] for alias, name in architecture.aliases.items() if name in export.known
    }
    saved = {
        name: export.pending(path, name)
        for name, path in paths.items()
        if _saved_module(export, name) in modules
    }
    return modules, saved


def write_adapter(
    folder: Path, export: Export, config: dict[str, Any], generation: dict[str, Any] | None
) -> str:
    """Returns the adapter's digest. `config` has what the merged export's adds to the base model's."""
    model = export.weights.model
    lora = model.tuning.lora
    assert lora is not None
    modules = {
        path.removesuffix("weight"): module_of(name)
        for name, path in export.known.items()
        if name.endswith("weight")
    }
    if not model.heads:  # AutoModel's modules have no prefix
        modules = {path: export.architecture.bare(module) for path, module in modules.items()}
    adapted = {path: module for path, module in modules.items() if f"{path}lora_a" in model.parameters}
    others = [module for path, module in modules.items() if path not in adapted]
    saved_modules, tensors = _heads(export)
    for path, module in adapted.items():
        for factor in ("lora_A", "lora_B"):
            tensors[f"{module}.{factor}.weight"] = export.pending(path + factor.lower())
    write_file(folder / WEIGHTS, {PREFIX + name: tensor for name, tensor in tensors.items()})
    if export.extra:
        write_file(folder / EXTRA_WEIGHTS, {path: export.pending(path) for path in export.extra})

    alpha = round(lora.scale * lora.rank, 9)
    settings = {
        "peft_type": "LORA",
        "task_type": next(
            (kind for end, kind in _TASK_TYPES.items() if export.class_name.endswith(end)), None
        ),
        "base_model_name_or_path": export.weights.source.name,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": lora.dropout,
        "bias": "none",
        "fan_in_fan_out": bool(export.architecture.transposed),
        "target_modules": shortest_names(adapted.values(), others + _UNUSED_MODULES),
        "modules_to_save": saved_modules or None,
        "inference_mode": True,
    }
    write_json(folder / CONFIG, settings)
    write_json(folder / NOTES, {"format": NOTES_FORMAT, "config": config, "generation": generation})
    export.write_tokenizer(folder)
    return file_digest(folder / WEIGHTS)
