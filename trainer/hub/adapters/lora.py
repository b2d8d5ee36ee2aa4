"""Which linear layers LoRA adapts, named as in PEFT's target_modules, and a job's LoRA configuration."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from trainer import config
from trainer.errors import UserError
from trainer.hub.adapters.reading import Adapter
from trainer.hub.architecture import Architecture
from trainer.hub.pretrained import Pretrained
from trainer.layers.parameters import Lora
from trainer.models.spec import Tuning
from trainer.models.transformer import Transformer

# The usual names of an MLP's projections also select the experts' matrices that hold them.
_IN_EXPERTS = dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "experts.gate_up_proj")
_IN_EXPERTS["w2"] = "experts.down_proj"


@dataclass(frozen=True)
class Projection:
    path: str  # our parameter path, with a trailing dot
    name: str  # the module's name in transformers
    outputs: int
    inputs: int
    experts: int = 1  # `outputs` counts the rows of them all

    @property
    def stack(self) -> str:
        return self.path.partition(".")[0]


def list_projections(architecture: Architecture) -> list[Projection]:
    body = replace(architecture.spec, heads={})
    parameters = Transformer(body, Tuning(lora=Lora(rank=1))).parameters
    paths = [path.removesuffix("lora_a") for path in parameters if path.endswith("lora_a")]
    names = {path: module_of(str(architecture.name_of(f"{path}weight"))) for path in paths}
    projections = []
    for path, name in names.items():
        outputs, inputs = parameters[f"{path}weight"].shape
        projections.append(Projection(path, name, outputs, inputs, parameters[f"{path}lora_a"].shape[0]))
    return projections


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _match_projections(projections: list[Projection], target: str, as_pattern: bool) -> list[Projection]:
    names = [target, _IN_EXPERTS.get(target, target)]
    named = [
        each
        for each in projections
        if target == "all-linear" or any(is_named(each.name, name) for name in names)
    ]
    if named or not as_pattern:
        return named
    try:
        return [each for each in projections if re.fullmatch(target, each.name)]
    except re.error as error:
        raise UserError(
            f"Model.lora_targets is {target!r}, which is no regular expression: {error}."
        ) from error


def _select_paths(architecture: Architecture, wanted: str | list[str]) -> frozenset[str]:
    """Returns the targets' paths. As in PEFT, a list has name suffixes, and a string may be a regex."""
    projections = list_projections(architecture)
    paths: set[str] = set()
    for target in [wanted] if isinstance(wanted, str) else wanted or [""]:
        found = _match_projections(projections, target, as_pattern=isinstance(wanted, str))
        if not found:
            names = dict.fromkeys(re.split(r"\.\d+\.", each.name)[-1] for each in projections)
            raise UserError(
                f"Model.lora_targets has {target!r}, which names none of this model's projections. "
                f"Give a list of these, or of their ends: {', '.join(names)}."
            )
        paths.update(each.path for each in found)
    return frozenset(paths)


def shortest_names(adapted: Collection[str], others: Collection[str]) -> list[str]:
    """Returns short target_modules with which PEFT finds the `adapted` modules and none of the `others`."""
    taken = {end for module in others for end in _list_suffixes(module)}
    shortest = (next((end for end in _list_suffixes(each) if end not in taken), each) for each in adapted)
    return sorted(set(shortest))


def _list_suffixes(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def _refuse_dropout_on_experts(
    options: config.Model, architecture: Architecture, paths: frozenset[str] | None
) -> None:
    if (
        options.lora_dropout
        and architecture.spec.body.experts
        and (paths is None or any(".experts." in path for path in paths))
    ):
        raise UserError(
            "As in PEFT, adapters on experts can have no dropout. Set Model.lora_dropout=0, or leave the "
            "experts out of Model.lora_targets."
        )


def new_lora(options: config.Model, architecture: Architecture) -> Lora | None:
    rank = options.lora_rank
    if not rank:
        # A rank of 0 switches a recipe's LoRA off on purpose.
        if rank is None and (options.lora_targets is not None or options.lora_dropout):
            raise UserError("Model.lora_targets and Model.lora_dropout need adapters. Set Model.lora_rank.")
        return None
    paths = None if options.lora_targets is None else _select_paths(architecture, options.lora_targets)
    _refuse_dropout_on_experts(options, architecture, paths)
    return Lora(rank, (options.lora_alpha or rank) / rank, options.lora_dropout or 0.0, paths)


def continued_lora(
    options: config.Model, architecture: Architecture, source: Pretrained, adapter: Adapter
) -> Lora:
    if options.trainable_layers is not None:
        raise UserError("Model.adapter trains the layers that it adapts. Set Model.trainable_layers=None.")
    lora = source.lora
    assert lora is not None
    wanted = options.lora_targets
    disagrees = {
        "lora_rank": options.lora_rank not in (None, lora.rank),
        "lora_alpha": options.lora_alpha and not math.isclose(options.lora_alpha, lora.scale * lora.rank),
        "lora_targets": wanted is not None and _select_paths(architecture, wanted) != lora.targets,
    }
    if name := next((name for name, differs in disagrees.items() if differs), None):
        raise UserError(
            f"Model.{name} is {getattr(options, name)!r}, but {adapter.name} was made with another. "
            f"Set Model.{name}=None to take the adapter's."
        )
    _refuse_dropout_on_experts(options, architecture, lora.targets)
    return replace(
        lora,
        dropout=lora.dropout if options.lora_dropout is None else options.lora_dropout,
        trained_tables=lora.trained_tables if options.unfreeze_embeddings else frozenset(),
    )
