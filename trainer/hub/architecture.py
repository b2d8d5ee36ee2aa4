"""A model's spec, and the mapping from our parameter paths to a Hugging Face checkpoint's weight names."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from trainer.errors import UserError
from trainer.models.spec import HeadSpec, ModelSpec, PooledLayerSpec, StackSpec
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
    prefix: str  # of the body's weights, such as "bert.", which a checkpoint with no head leaves out
    names: dict[str, str]  # maps our path of a module or a weight to theirs; {} is the layer's index
    aliases: dict[str, str] = field(default_factory=dict)  # a tied weight's other names, which are read first
    transposed: str | None = None  # matches the names that are stored as [inputs, outputs]
    # Shapes of weights that we never use, but must export because the class has them.
    carried: dict[str, tuple[int, ...]] = field(default_factory=dict)
    prefixes: tuple[str, ...] = ()  # the prefixes of all the family's classes, where those differ
    ignored: str | None = None  # matches the names of stored weights that this class may ignore
    untouched: str | None = None  # matches the stored weights that are only copied to an export
    bare_prefix: str = ""  # of the body's weights in AutoModel's class, if that holds more than the body
    never_quantized: str | None = None  # matches the projections that transformers keeps out of 4 bits

    def unprefixed(self, name: str) -> str:
        prefixes = (prefix for prefix in (self.prefix, *self.prefixes) if prefix and name.startswith(prefix))
        return name.removeprefix(max(prefixes, key=len, default=""))

    def forms_of(self, name: str) -> list[str]:
        """Lists the names that a weight may have in checkpoints of the family's various classes."""
        bare = self.unprefixed(name)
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
        names = {path: self.bare_prefix + self.unprefixed(name) for path, name in self.names.items()}
        return replace(self, names=names, prefix="", prefixes=(*filter(None, [self.prefix]), *self.prefixes))

    def is_in_body(self, name: str) -> bool:
        """Whether a weight of that name lies in the embeddings or the layers."""
        general = self._without_layer_index(name)
        modules = (each for path, each in self.names.items() if not path.startswith("heads."))
        return any(general.startswith(self._without_layer_index(module) + ".") for module in modules)

    def _without_layer_index(self, name: str) -> str:
        return re.sub(r"\.\d+\.", ".{}.", self.unprefixed(name))

    def is_transposed(self, name: str) -> bool:
        return bool(self.transposed and re.search(self.transposed, name))


def prefixed(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours + path: theirs + name for path, name in names.items()}


def single_stack(
    config: Any, body: StackSpec, prefix: str, names: dict[str, str], heads: Heads, pools_last: bool = False
) -> Architecture:
    """Builds the architecture of an encoder-only or a decoder-only model."""
    # The output bias has two names. ALBERT's checkpoints hold both, and only the decoder's is trained.
    bias = heads.names.get("language.output.bias")
    spec = ModelSpec(body=body, heads=heads.specs, init_std=config.initializer_range, pools_last=pools_last)
    return Architecture(
        spec=spec,
        class_name=heads.class_name,
        prefix=prefix,
        names=prefixed("body.", prefix, names) | prefixed("heads.", "", heads.names),
        aliases={bias.removesuffix("bias") + "decoder.bias": bias} if bias else {},
    )


def select_head(config: Any, request: HeadRequest, options: Mapping[str, Value]) -> Value:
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
