"""Lists the linear layers that LoRA can adapt, and selects them by name as PEFT's target_modules does."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from trainer.errors import UserError
from trainer.hub.architecture import Architecture
from trainer.layers.parameters import Lora
from trainer.models.spec import Tuning
from trainer.models.transformer import Transformer


@dataclass(frozen=True)
class Projection:
    path: str  # our parameter path, with a trailing dot
    name: str  # the module's name in transformers
    outputs: int
    inputs: int

    @property
    def stack(self) -> str:
        return self.path.partition(".")[0]


def projections_of(architecture: Architecture) -> list[Projection]:
    body = replace(architecture.spec, heads={})
    parameters = Transformer(body, Tuning(lora=Lora(rank=1))).parameters
    paths = [path.removesuffix("lora_a") for path in parameters if path.endswith("lora_a")]
    return [
        Projection(
            path, module_of(str(architecture.name_of(f"{path}weight"))), *parameters[f"{path}weight"].shape
        )
        for path in paths
    ]


def module_of(weight: str) -> str:
    return weight.rpartition(".")[0]


def is_named(module: str, target: str) -> bool:
    return f".{module}".endswith(f".{target}")


def _match_projections(projections: list[Projection], target: str, as_pattern: bool) -> list[Projection]:
    named = [each for each in projections if target == "all-linear" or is_named(each.name, target)]
    if named or not as_pattern:
        return named
    try:
        return [each for each in projections if re.fullmatch(target, each.name)]
    except re.error as error:
        raise UserError(
            f"Model.lora_targets is {target!r}, which is no regular expression: {error}."
        ) from error


def select_paths(architecture: Architecture, wanted: str | list[str]) -> frozenset[str]:
    """Returns the targets' paths. As in PEFT, a list has name suffixes, and a string may be a regex."""
    projections = projections_of(architecture)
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
