"""Writes a LoRA run's adapters and head as a folder that PEFT loads on the base model."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from more_itertools import partition

from trainer.hub.adapters import reading
from trainer.hub.adapters.base_checksums import checksum_base, quantization_on_load
from trainer.hub.adapters.experts import is_experts_module, to_peft_names
from trainer.hub.adapters.lora import module_of, shortest_names
from trainer.hub.export import Export
from trainer.hub.files.json_files import write_json
from trainer.hub.files.lookup import EXTRA_WEIGHTS
from trainer.hub.files.shards import PendingTensor, write_file
from trainer.hub.head_classes import PEFT_TASK_TYPES, head_kind_of_class
from trainer.layers.parameters import TOKEN_ROWS, Lora, LoraSize
from trainer.models.transformer import INPUT_TABLE, OUTPUT_TABLE
from trainer.storage.checksums import file_digest

_UNUSED_MODULES = ["pooler.dense"]  # transformers' classes may have these, though our models do not
# In a mixture of experts, PEFT would take these names alone for both the experts and any dense MLP.
_AMBIGUOUS_NAMES = ["gate_up_proj", "gate_proj", "up_proj", "down_proj"]


def _module_to_save(export: Export, name: str) -> str:
    """Returns the modules_to_save entry for a weight: a whole head, or PEFT would wrap parts twice."""
    prefix = export.architecture.prefix
    if prefix and name.startswith(prefix):
        return module_of(name)
    # An EncoderDecoderModel's head lies within its decoder.
    depth = 2 if export.class_name == "EncoderDecoderModel" else 1
    return ".".join(name.split(".")[:depth])


def _is_replaced(export: Export, path: str) -> bool:
    """Whether the weight's initial value did not come from the base model."""
    weights = export.weights
    return path in weights.new or weights.stored.get(path) in weights.source.replaced


def _collect_heads(export: Export) -> tuple[list[str], dict[str, PendingTensor]]:
    """Returns the head modules that differ from the base model's, and their weights under every alias."""
    weights = export.weights
    architecture = export.architecture
    paths = {name: path for name, path in export.known.items() if path.startswith("heads.")}
    # A changed output table is no reason to save the head, since `_collect_tables` saves that table.
    changed = [
        name
        for name, path in paths.items()
        if path != f"{OUTPUT_TABLE}weight"
        and (weights.model.parameters[path].trains or _is_replaced(export, path))
    ]
    modules = sorted({_module_to_save(export, name) for name in changed})
    paths |= {
        alias: export.known[name] for alias, name in architecture.aliases.items() if name in export.known
    }
    saved = {
        name: export.pending(path, name)
        for name, path in paths.items()
        if _module_to_save(export, name) in modules
    }
    return modules, saved


@dataclass
class _Tables:
    """The parts of the embedding tables that go into the adapter."""

    tensors: dict[str, PendingTensor] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)
    token_indices: dict[str, list[int]] = field(default_factory=dict)


def _collect_tables(export: Export, modules: dict[str, str], saved_heads: list[str]) -> _Tables:
    """`modules` has the name of each module by its path. A tied output layer is not among them."""
    model = export.weights.model
    source = export.weights.source
    language = export.architecture.spec.heads.get("language")
    output = export.architecture.name_of(f"{OUTPUT_TABLE}weight")
    is_in_saved_head = bool(language and output and _module_to_save(export, output) in saved_heads)
    # PEFT applies trainable tokens to both tables if the config ties them, and never to a saved module.
    rows_fit_peft = not export.unties_tables and not is_in_saved_head
    tables = _Tables()
    for path in (INPUT_TABLE, OUTPUT_TABLE):
        if path not in modules:
            continue
        module = modules[path]
        weight = f"{path}weight"
        rows = model.tuning.token_rows if path + TOKEN_ROWS in model.parameters else source.token_rows
        ids = list(rows.get(path, ()))
        was_saved = source.lora is not None and path in source.lora.trained_tables
        # Stored outside a saved module, an output table would overwrite the input table that it is tied to.
        is_still_shared = path == OUTPUT_TABLE and export.unties_tables and not tables.modules_to_save
        if was_saved or is_still_shared or (ids and not rows_fit_peft):
            if path == INPUT_TABLE or not is_in_saved_head:
                tables.modules_to_save.append(module)
            tables.tensors[f"{module}.weight"] = export.pending(weight)
            continue
        if ids:
            tables.token_indices[module] = ids
            tables.tensors[module + reading.ROWS_SUFFIX] = PendingTensor.of(export.rows(weight, ids))
        if _is_replaced(export, weight):
            wrapper = ".token_adapter.base_layer" if ids else ""
            tables.tensors[f"{module}{wrapper}.weight"] = export.pending(weight)
    if language and language.tied and output and tables.modules_to_save and not is_in_saved_head:
        # PEFT trains a copy of a saved table, which the output layer would not follow.
        tables.modules_to_save.append(module_of(output))
        tables.tensors[output] = export.pending(f"{INPUT_TABLE}weight")
    return tables


def _alpha(size: LoraSize) -> float:
    alpha = round(size.scale * size.rank, 9)
    return int(alpha) if alpha.is_integer() else alpha


def _size_settings(lora: Lora, adapted: dict[str, str]) -> dict[str, Any]:
    usual = LoraSize(lora.rank, lora.scale)
    sizes = {module: lora.size_at(path) for path, module in adapted.items()}
    ranks = {module: size.rank for module, size in sizes.items() if size.rank != usual.rank}
    alphas = {module: _alpha(size) for module, size in sizes.items() if _alpha(size) != _alpha(usual)}
    return {"r": usual.rank, "lora_alpha": _alpha(usual), "rank_pattern": ranks, "alpha_pattern": alphas}


def write_adapter(
    folder: Path, export: Export, config: dict[str, Any], generation: dict[str, Any] | None
) -> str:
    """Returns the adapter's digest. `config` has the entries that a merged export would add."""
    model = export.weights.model
    source = export.weights.source
    lora = model.tuning.lora
    assert lora is not None
    modules = {
        path.removesuffix("weight"): module_of(name)
        for name, path in export.known.items()
        if name.endswith("weight")
    }
    if not model.heads:  # AutoModel's modules have no prefix
        architecture = export.architecture
        modules = {
            path: architecture.bare_prefix + architecture.unprefixed(module)
            for path, module in modules.items()
        }
    adapted = {path: module for path, module in modules.items() if f"{path}lora_a" in model.parameters}
    others = [module for path, module in modules.items() if path not in adapted]
    towers = [name for name in export.weights.untouched if not export.architecture.is_in_body(name)]
    others += [module_of(name).removesuffix(".linear") for name in towers]  # Gemma 4 wraps its projections.
    if source.has_towers:
        # Qwen3.5's text-only class has other names. PEFT must fail there, and not load empty adapters.
        others += [export.architecture.unprefixed(module) for module in adapted.values()]
    others += _AMBIGUOUS_NAMES if model.spec.body.experts else []
    saved_modules, tensors = _collect_heads(export)
    tables = _collect_tables(export, modules, saved_modules)
    tensors |= tables.tensors
    saved_modules += tables.modules_to_save
    for path, module in adapted.items():
        for factor in ("lora_A", "lora_B"):
            tensors[f"{module}.{factor}.weight"] = export.pending(path + factor.lower())
    prefixed = {reading.PREFIX + name: tensor for name, tensor in to_peft_names(tensors).items()}
    write_file(folder / reading.WEIGHTS, prefixed, export.dtype)
    if export.extra:
        write_file(
            folder / EXTRA_WEIGHTS, {path: export.pending(path) for path in export.extra}, export.dtype
        )

    linear, experts = map(list, partition(is_experts_module, adapted.values()))
    head_kind = head_kind_of_class(export.class_name)
    settings = {
        "peft_type": "LORA",
        "task_type": PEFT_TASK_TYPES.get(head_kind) if head_kind else "FEATURE_EXTRACTION",
        "base_model_name_or_path": os.path.expanduser(source.name),
        "revision": source.commit,
        **_size_settings(lora, adapted),
        "lora_dropout": lora.dropout,
        "bias": "none",
        "fan_in_fan_out": bool(export.architecture.transposed),
        "target_modules": shortest_names(linear, [*others, *experts, *_UNUSED_MODULES]),
        "modules_to_save": saved_modules or None,
        "inference_mode": True,
    }
    if experts:
        settings["target_parameters"] = shortest_names(experts, [*others, *linear])
    if tables.token_indices:
        settings["trainable_token_indices"] = tables.token_indices
    write_json(folder / reading.CONFIG, settings)
    notes = {
        "format": reading.NOTES_FORMAT,
        "config": config,
        "generation": generation,
        "tensors": [*map(reading.unwrap_name, tensors), *export.extra],
        "base_checksums": checksum_base(export),
        "base_config": (source.base or source).record_config(),
        "base_quantization": quantization_on_load(source),
    }
    write_json(folder / reading.NOTES, notes)
    export.write_tokenizer(folder)
    return file_digest(folder / reading.WEIGHTS)
