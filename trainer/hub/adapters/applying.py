"""Applies a LoRA adapter to a checkpoint: merged for inference, but separate in training and on 4 bits."""

import functools
import logging
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.hub.adapters.base_checksums import check_base
from trainer.hub.adapters.lora import Projection, list_projections
from trainer.hub.adapters.peft_rules import PeftRules
from trainer.hub.adapters.reading import REMEDY, Adapter, is_lora_matrix, mismatch_error
from trainer.hub.adapters.tables import AdaptedTables, adapt_tables
from trainer.hub.architecture import HeadRequest
from trainer.hub.files.config_checks import MAX_LABELS, NOTES_KEY
from trainer.hub.files.experts import lora_update
from trainer.hub.files.tensors import LazyTensor, Tensors, are_equal
from trainer.hub.files.tokenizer_files import open_tokenizer
from trainer.hub.head_classes import CLASS_SUFFIXES, LABEL_HEAD_MODULES
from trainer.hub.pretrained import Pretrained
from trainer.hub.truncation import truncate_architecture
from trainer.layers.parameters import Lora
from trainer.models.spec import Tuning
from trainer.models.transformer import Transformer

logger = logging.getLogger("trainer")

MERGED = "adapters"  # a key in an export's notes: the digests of the adapters merged into it
TRAINED_SINCE_MERGE = "trained_since_merge"  # another: whether its latest training had no adapters
_OUTPUT_LAYER = re.compile(r"(^|\.)(classifier|score|out_proj)\.weight$")


class _AdapterOnBase:
    """Matches an adapter's tensors to its base model's weights, and checks that they fit."""

    def __init__(self, base: Pretrained, adapter: Adapter) -> None:
        self.base = base
        self.adapter = adapter
        self.rules = PeftRules(adapter)
        self._mismatch = functools.partial(mismatch_error, adapter, base.name)
        self.architecture = base.architecture(HeadRequest("none"))
        bare = self.architecture.unprefixed
        self._stored_as = {bare(name): name for name in base.tensors}
        available = {bare(each.name): each for each in list_projections(self.architecture)}
        self.projections = {
            name: available[bare(name)] for name in adapter.modules if bare(name) in available
        }
        if separate := next((name for name in adapter.modules if re.search(r"\.experts\.\d+\.", name)), None):
            raise UserError(
                f"The adapter {adapter.name} has matrices for each expert, such as {separate}, as "
                f"transformers 4 needed. That is not supported. {REMEDY}"
            )
        if not self.projections:
            own = ", ".join(adapter.modules[:3]) or "nothing"
            raise self._mismatch(f"it adapts none of that model's projections, but {own}")
        for module, projection in self.projections.items():
            self._check_shapes(module, projection.outputs, projection.inputs, projection.experts)
        self._check_targets(available)
        self._check_saved_head()

    def _check_shapes(self, module: str, outputs: int, inputs: int, experts: int) -> None:
        rank = experts * self.rules.size_of(module).rank
        for factor, wanted in (("lora_A", (rank, inputs)), ("lora_B", (outputs // experts, rank))):
            name = f"{module}.{factor}.weight"
            if name not in self.adapter.tensors:
                raise self._mismatch(f"it lacks {name}")
            if (shape := self.adapter.tensors[name].shape) != wanted:
                raise self._mismatch(f"{name} has shape {list(shape)}, where {list(wanted)} is needed")

    def _check_targets(self, available: dict[str, Projection]) -> None:
        """The file must hold an adapter for each projection that its settings choose, and for no other."""
        if not self.adapter.settings.get("target_modules"):
            return
        first = next(iter(self.projections))
        prefix = first.removesuffix(self.architecture.unprefixed(first))
        # An adapter may cover only the encoder, unless it was trained to generate.
        stacks = {"body", *(each.stack for each in self.projections.values())}
        if self.adapter.head_kind == "seq2seq":
            stacks.add("decoder")
        for name, projection in available.items():
            module = prefix + name
            is_target = projection.stack in stacks and self.rules.is_target(module)
            if is_target and module not in self.projections and not self.rules.is_saved(module):
                raise self._mismatch(f"it lacks {module}.lora_A.weight, which its target_modules call for")
            if module in self.projections and not is_target:
                raise self._mismatch(f"it adapts {module}, which its target_modules leave out")

    def _check_saved_head(self) -> None:
        """Refuses an adapter whose head is missing, since the base model's head would silently be used."""
        kind = self.adapter.head_kind
        if kind not in LABEL_HEAD_MODULES:
            return
        architecture = truncate_architecture(self.base.architecture(HeadRequest(kind)), 1)
        for path in Transformer(architecture.spec, Tuning()).parameters:
            name = str(architecture.name_of(path))
            is_due = path.startswith("heads.") and self.rules.is_saved(name)
            if is_due and not any(form in self.adapter.tensors for form in architecture.forms_of(name)):
                raise self._mismatch(f"it lacks {name}, which belongs to its head")

    def check_can_train(self) -> None:
        """The adapter that a run writes has only projections, token tables and heads."""
        untouched = self.architecture.untouched
        for module in self.adapter.modules:
            is_router = module.endswith(".gate") and module not in self.projections
            if is_router or (untouched and re.search(untouched, f"{module}.weight")):
                raise UserError(
                    f"The adapter {self.adapter.name} adapts {module}, which cannot train here. {REMEDY}"
                )

    def lora(self, tables: AdaptedTables) -> Lora:
        sizes = {projection.path: self.rules.size_of(name) for name, projection in self.projections.items()}
        dropout = self.adapter.settings.get("lora_dropout", 0.0)
        return Lora(*self.rules.usual_size, dropout, frozenset(sizes), sizes, tables.saved)

    def _stored_name(self, name: str) -> str:
        return self._stored_as.get(self.architecture.unprefixed(name), name)

    def _merge(self, module: str, weight: LazyTensor) -> np.ndarray:
        name = self._stored_name(f"{module}.weight")
        lora_a = self.adapter.tensors[f"{module}.lora_A.weight"]()
        lora_b = self.adapter.tensors[f"{module}.lora_B.weight"]()
        change = lora_update(lora_a, lora_b, self.rules.size_of(module).rank)
        change *= np.float32(self.rules.size_of(module).scale)
        merged = weight() + (change.T if self.architecture.is_transposed(name) else change)
        if not np.isfinite(merged).all():
            raise self._mismatch(f"merging it makes {name} overflow")
        return merged

    def merge_modules(self, modules: list[str], into: Tensors) -> Tensors:
        tensors = {}
        for module in modules:
            name = self._stored_name(f"{module}.weight")
            if name not in into or len(into[name].shape) != 2:
                raise self._mismatch(f"it adapts {module}, for which that model has no matrix of its own")
            shape = into[name].shape
            outputs, inputs = shape[::-1] if self.architecture.is_transposed(name) else shape
            experts = self.projections[module].experts if module in self.projections else 1
            self._check_shapes(module, outputs, inputs, experts)
            tensors[name] = LazyTensor(shape, functools.partial(self._merge, module, into[name]))
        return tensors

    def factors(self) -> Tensors:
        """Returns the LoRA matrices A and B under our parameter paths, as initial values for training."""
        return {
            projection.path + factor.lower(): self.adapter.tensors[f"{module}.{factor}.weight"]
            for module, projection in self.projections.items()
            for factor in ("lora_A", "lora_B")
        }

    def heads(self, tables: AdaptedTables) -> Tensors:
        """Returns the adapter's heads. We train heads in full, so any LoRA on a head is merged into it."""
        heads: Tensors = {}
        for name, tensor in self.adapter.tensors.items():
            stored = self._stored_name(name)
            if is_lora_matrix(name) or name in tables.used:
                continue
            if stored in self.base.tensors and are_equal(tensor, self.base.tensors[stored]):
                continue
            if ".lora_" in name or ".token_adapter." in name or self.architecture.is_in_body(name):
                raise UserError(
                    f"The adapter {self.adapter.name} has its own {name}, which is not supported. Supported: "
                    f"adapters on projections, token tables and whole heads. {REMEDY}"
                )
            heads[stored] = tensor
        modules = [module for module in self.adapter.modules if module not in self.projections]
        return heads | self.merge_modules(modules, self.base.tensors | tables.tensors | heads)


def _head_config(base: Pretrained, adapter: Adapter) -> dict[str, Any]:
    """PEFT stores no labels, so their number comes from the head."""
    config: dict[str, Any] = {}
    if adapter.head_kind in LABEL_HEAD_MODULES:
        config["architectures"] = ["PeftModel" + CLASS_SUFFIXES[adapter.head_kind][0]]
    shapes = [tensor.shape for name, tensor in adapter.tensors.items() if _OUTPUT_LAYER.search(name)]
    if shapes and (len(shapes[0]) != 2 or not 1 <= shapes[0][0] <= MAX_LABELS):
        raise mismatch_error(adapter, base.name, f"its head has shape {list(shapes[0])}")
    if shapes and shapes[0][0] != base.config.num_labels:
        names = [f"LABEL_{index}" for index in range(shapes[0][0])]
        config["id2label"] = dict(enumerate(names))
        config["label2id"] = {name: index for index, name in enumerate(names)}
    return config


def _warn_of_other_base(base: Pretrained, adapter: Adapter) -> None:
    """Without checksums a different name only gives a warning, since a base is often a renamed copy."""
    trained_on = adapter.settings.get("base_model_name_or_path")
    if trained_on and PurePosixPath(trained_on).name != PurePosixPath(base.name).name:
        logger.warning(
            "The adapter %s was trained on %s, but Model.name is %s.", adapter.name, trained_on, base.name
        )


def with_adapter(base: Pretrained, adapter: Adapter, training: bool) -> Pretrained:
    held = base.notes.get(MERGED, [])
    if held and adapter.digest in held:
        if training:
            raise UserError(
                f"{base.name} has the adapter {adapter.name} merged into it already. "
                "Set Model.name to the adapter's base model, or Model.adapter=None."
            )
        # One gin file serves every mode, so it may still name the adapter that training began with.
        logger.info("%s has the adapter %s merged into it already.", base.name, adapter.name)
        return base
    adapted_base = _AdapterOnBase(base, adapter)
    if training:
        adapted_base.check_can_train()
    if "base_checksums" in adapter.notes:
        check_base(base, adapter)
    else:
        _warn_of_other_base(base, adapter)
    tables = adapt_tables(base, adapter, adapted_base.rules)
    tensors: Tensors = {}
    heads: Tensors = {}
    if base.tensors:  # A plan reads no weights.
        heads = adapted_base.heads(tables)
        if training or base.quantization:
            projections = adapted_base.factors()
        else:
            projections = adapted_base.merge_modules(list(adapted_base.projections), base.tensors)
        tensors = base.tensors | tables.tensors | heads | projections
    config = base.stored_config | (adapter.notes.get("config") or _head_config(base, adapter)) | tables.config
    config[NOTES_KEY] = config.get(NOTES_KEY, {}) | {MERGED: [*held, adapter.digest]}
    source = replace(
        base,
        stored_config=config,
        adapter_files=(adapter.name, adapter.folder),
        generation=adapter.notes.get("generation") or base.generation,
        tensors=tensors,
        base=base,
        lora=adapted_base.lora(tables),
        token_rows=tables.token_rows,
        replaced=frozenset(heads) | tables.replaced,
    )
    source.check_config()
    if (adapter.folder / "tokenizer_config.json").exists():
        source = replace(source, tokenizer=open_tokenizer(adapter.name, adapter.folder, source.whole_config))
    return source
