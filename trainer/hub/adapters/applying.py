"""A checkpoint with an adapter on it: merged for scoring and predicting, and kept apart for training."""

import functools
import logging
import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.hub.adapters.reading import REMEDY, Adapter, is_factor
from trainer.hub.adapters.targets import projections_of
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import NOTES_KEY, Pretrained, open_tokenizer
from trainer.hub.tensors import Tensors

logger = logging.getLogger("trainer")

MERGED = "adapters"  # in an export's notes: the digests of those that its weights hold
_PEFT_CLASSES = {
    "SEQ_CLS": "PeftModelForSequenceClassification",
    "TOKEN_CLS": "PeftModelForTokenClassification",
    "QUESTION_ANS": "PeftModelForQuestionAnswering",
}
_OUTPUT_LAYER = re.compile(r"(^|\.)(classifier|score|out_proj)\.weight$")


class Fitting:
    """An adapter's tensors beside those of its base model."""

    def __init__(self, base: Pretrained, adapter: Adapter) -> None:
        self.base = base
        self.adapter = adapter
        self.architecture = base.architecture(HeadRequest("none"))
        bare = self.architecture.bare
        self._stored_as = {bare(name): name for name in base.tensors}
        projections = {bare(each.name): each for each in projections_of(self.architecture)}
        self.projections = {
            name: projections[bare(name)] for name in adapter.modules if bare(name) in projections
        }
        if not self.projections:
            own = ", ".join(adapter.modules[:3]) or "nothing"
            raise self._misfit(f"it adapts none of that model's projections, but {own}")
        for module, projection in self.projections.items():
            self._check_shapes(module, projection.outputs, projection.inputs)

    def _misfit(self, cause: str) -> UserError:
        trained_on = self.adapter.settings.get("base_model_name_or_path")
        hint = f" It was trained on {trained_on}." if trained_on else ""
        return UserError(f"The adapter {self.adapter.name} does not fit {self.base.name}: {cause}.{hint}")

    def _check_shapes(self, module: str, outputs: int, inputs: int) -> None:
        rank = self.adapter.rank
        for factor, wanted in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
            name = f"{module}.{factor}.weight"
            if name not in self.adapter.tensors:
                raise self._misfit(f"it lacks {name}")
            if (shape := self.adapter.tensors[name]().shape) != wanted:
                raise self._misfit(f"{name} has shape {list(shape)}, where {list(wanted)} is needed")

    def _stored(self, name: str) -> str:
        return self._stored_as.get(self.architecture.bare(name), name)

    def _merged(self, module: str) -> np.ndarray:
        name = self._stored(f"{module}.weight")
        change = (
            self.adapter.tensors[f"{module}.lora_B.weight"]()
            @ self.adapter.tensors[f"{module}.lora_A.weight"]()
        )
        change *= np.float32(self.adapter.scale)
        return self.base.tensors[name]() + (change.T if self.architecture.is_transposed(name) else change)

    def merged(self, modules: list[str]) -> Tensors:
        for module in modules:
            if self._stored(f"{module}.weight") not in self.base.tensors:
                raise self._misfit(f"it adapts {module}, for which that model has no weights of its own")
        return {
            self._stored(f"{module}.weight"): functools.partial(self._merged, module) for module in modules
        }

    def factors(self) -> Tensors:
        """Under our own paths, from which the model's adapters then start."""
        return {
            projection.path + factor.lower(): self.adapter.tensors[f"{module}.{factor}.weight"]
            for module, projection in self.projections.items()
            for factor in ("lora_A", "lora_B")
        }

    def heads(self) -> Tensors:
        """Heads train in full here, so the adapters that PEFT put on theirs are merged."""
        modules = [module for module in self.adapter.modules if module not in self.projections]
        heads = self.merged(modules)
        for module in modules:
            self._check_shapes(module, *self.base.tensors[self._stored(f"{module}.weight")]().shape)
        for name, read in self.adapter.tensors.items():
            stored = self._stored(name)
            if is_factor(name) or (
                stored in self.base.tensors and np.array_equal(read(), self.base.tensors[stored]())
            ):
                continue
            if ".lora_" in name or self.architecture.is_in_body(name):
                raise UserError(
                    f"The adapter {self.adapter.name} has its own {name}, which is not supported. Supported: "
                    f"adapters on projections, and whole heads. {REMEDY}"
                )
            heads[stored] = read
        return heads


def _head_config(base: Pretrained, adapter: Adapter) -> dict[str, Any]:
    """PEFT stores no labels, so their number comes from the head."""
    config: dict[str, Any] = {}
    if class_name := _PEFT_CLASSES.get(adapter.settings.get("task_type") or ""):
        config["architectures"] = [class_name]
    counts = [len(read()) for name, read in adapter.tensors.items() if _OUTPUT_LAYER.search(name)]
    if counts and counts[0] != base.config.num_labels:
        names = [f"LABEL_{index}" for index in range(counts[0])]
        config |= {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
        }
    return config


def _notice_another_base(base: Pretrained, adapter: Adapter) -> None:
    trained_on = adapter.settings.get("base_model_name_or_path")
    if trained_on and PurePosixPath(trained_on).name != PurePosixPath(base.name).name:
        logger.warning(
            "The adapter %s was trained on %s, but Model.name is %s.", adapter.name, trained_on, base.name
        )


def with_adapter(base: Pretrained, adapter: Adapter, training: bool) -> Pretrained:
    held = base.notes.get(MERGED, [])
    if adapter.digest in held:
        if training:
            raise UserError(
                f"{base.name} has the adapter {adapter.name} merged into it already. "
                "Set Model.name to the adapter's base model, or Model.adapter=None."
            )
        # One gin file serves every mode, so it may still name the adapter that training began with.
        logger.info("%s has the adapter %s merged into it already.", base.name, adapter.name)
        return base
    fitting = Fitting(base, adapter)
    _notice_another_base(base, adapter)
    config = base.stored_config | (adapter.notes.get("config") or _head_config(base, adapter))
    config[NOTES_KEY] = config.get(NOTES_KEY, {}) | {MERGED: [*held, adapter.digest]}
    source = replace(
        base,
        stored_config=config,
        generation=adapter.notes.get("generation") or base.generation,
        lora_targets=frozenset(each.path for each in fitting.projections.values()),
    )
    if (adapter.folder / "tokenizer_config.json").exists():
        source = replace(source, tokenizer=open_tokenizer(adapter.name, adapter.folder, source.config))
    if not base.tensors:  # a plan reads no weights
        return source
    heads = fitting.heads()
    projections = fitting.factors() if training else fitting.merged(list(fitting.projections))
    return replace(source, tensors=base.tensors | heads | projections, adapted_heads=frozenset(heads))
