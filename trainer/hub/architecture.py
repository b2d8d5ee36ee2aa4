"""What a family file returns: the model's spec, and each weight's name in a Hugging Face checkpoint."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from trainer.errors import UserError
from trainer.layers.basic import ACTIVATIONS
from trainer.models.spec import HeadSpec, ModelSpec, PooledLayerSpec
from trainer.models.transformer import TEACHER_PREFIX

Value = TypeVar("Value")


@dataclass(frozen=True)
class HeadRequest:
    """`kind` is a task's name, "pretraining" (masked tokens and a sentence objective) or "none".

    "bare" is "none" as AutoModel saves it, with no prefix before its weights' names.
    """

    kind: str
    outputs: int = 2
    tied: bool = True
    after_pooling: dict[str, PooledLayerSpec] = field(default_factory=dict)


@dataclass(frozen=True)
class Heads:
    """The heads of one Hugging Face class."""

    class_name: str
    specs: dict[str, HeadSpec] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    spec: ModelSpec
    class_name: str
    prefix: str  # of the body's weights, which a checkpoint with no head leaves out
    names: dict[str, str]  # our module or weight, to theirs; {} is the layer
    aliases: dict[str, str] = field(default_factory=dict)  # a tied weight's other names, which are read first
    transposed: str | None = None  # matches the names that are stored as [inputs, outputs]
    carried: dict[str, tuple[int, ...]] = field(default_factory=dict)  # unused, but the class has them
    prefixes: tuple[str, ...] = ()  # those of all the family's classes, where they differ
    spare: str | None = None  # matches what the family's checkpoints may hold and this class does not use

    def bare(self, name: str) -> str:
        """Without the body's prefix."""
        prefixes = (prefix for prefix in (self.prefix, *self.prefixes) if prefix and name.startswith(prefix))
        return name.removeprefix(next(prefixes, ""))

    def forms_of(self, name: str) -> list[str]:
        """What a weight is called in a checkpoint of any of the family's classes."""
        bare = self.bare(name)
        return [name, bare, *(prefix + bare for prefix in self.prefixes)]

    def name_of(self, path: str) -> str | None:
        path = path.removeprefix(TEACHER_PREFIX)
        layer = re.search(r"blocks\.(\d+)\.", path)
        general = re.sub(r"blocks\.\d+\.", "blocks.{}.", path)
        module, _, weight = general.rpartition(".")
        if general not in self.names and (module not in self.names or weight not in ("weight", "bias")):
            return None
        name = self.names.get(general) or f"{self.names[module]}.{weight}"
        return name.format(layer.group(1) if layer else "")

    def without_prefix(self) -> "Architecture":
        names = {path: self.bare(name) for path, name in self.names.items()}
        return replace(self, names=names, prefix="", prefixes=(*filter(None, [self.prefix]), *self.prefixes))

    def is_in_body(self, name: str) -> bool:
        """Whether a weight of that name lies in the embeddings or the layers."""
        general = re.sub(r"\.\d+\.", ".{}.", self.bare(name))
        modules = (each for path, each in self.names.items() if not path.startswith("heads."))
        return any(
            general.startswith(re.sub(r"\.\d+\.", ".{}.", self.bare(module)) + ".") for module in modules
        )

    def is_transposed(self, name: str) -> bool:
        return bool(self.transposed and re.search(self.transposed, name))


def under(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours + path: theirs + name for path, name in names.items()}


def offered(config: Any, request: HeadRequest, options: Mapping[str, Value]) -> Value:
    if request.kind not in options:
        tasks = ", ".join(kind for kind in options if kind not in ("none", "pretraining"))
        wanted = {"pretraining": "a sentence objective", "none": "features"}.get(request.kind, request.kind)
        remedies = {
            "seq2seq": " To build an encoder-decoder from it, set Model.decoder_name too.",
            "causal_lm": " BERT, ELECTRA and RoBERTa models can, if their config.json has is_decoder=true.",
        }
        raise UserError(
            f"A {config.model_type} model cannot be used for {wanted}. Its tasks are: {tasks}."
            + (remedies.get(request.kind, "") if "masked_lm" in options else "")
        )
    return options[request.kind]


def supported(config: Any, setting: str, allowed: Collection[Any]) -> Any:
    """The config's value, or the first allowed one where it has none. Any other value is refused."""
    value = getattr(config, setting, None)
    if value is not None and value not in allowed:
        raise UserError(
            f"This {config.model_type} checkpoint's config.json has {setting}={value!r}, which is not "
            f"supported. Supported: {', '.join(map(repr, allowed))}."
        )
    return next(iter(allowed)) if value is None else value


def activation(config: Any, setting: str) -> str:
    return supported(config, setting, ACTIVATIONS)
