"""Opens a pretrained checkpoint: its config, its tokenizer and its lazily read tensors."""

import copy
import functools
import json
import math
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import transformers

from trainer import config as settings
from trainer.errors import UserError
from trainer.hub import towers
from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import FAMILIES, encoder_decoder
from trainer.hub.files import lookup
from trainer.hub.files.bitsandbytes import declared_format, join_quantized
from trainer.hub.files.config_checks import (
    NESTED_CONFIGS,
    NOTES_KEY,
    check_setting,
    check_spec,
    check_stored_config,
)
from trainer.hub.files.experts import Parts, stack_experts
from trainer.hub.files.json_files import read_json_object
from trainer.hub.files.tensors import Tensors, are_equal, holds_bfloat16, open_tensors
from trainer.hub.files.tokenizer_files import open_tokenizer
from trainer.hub.head_classes import LABEL_HEAD_MODULES, head_kind_of_class
from trainer.hub.local_paths import without_path_keys
from trainer.hub.truncation import truncate_architecture
from trainer.layers.parameters import Lora, TokenRows
from trainer.layers.quantization.format import Quantization
from trainer.models.spec import Tuning, with_dropout
from trainer.models.transformer import Transformer
from trainer.runtime.precision import RangeNeed
from trainer.storage.checksums import digest, file_digest

EXPORT_FORMAT = 1
FROM_BFLOAT16 = "from_bfloat16"  # a key in an export's notes: the model came from a bfloat16 checkpoint
EXPORT_DTYPE = "dtype"  # a key in an export's notes: its Export.dtype, which is float32 if the key is absent
_HEAD_KEYS = (NOTES_KEY, "id2label", "label2id")


@dataclass(frozen=True)
class Pretrained:
    name: str
    stored_config: dict[str, Any]
    generation: dict[str, Any] = field(default_factory=dict)
    tokenizer: Any = None
    weight_files: list[Path] = field(default_factory=list)
    tensors: Tensors = field(default_factory=dict, repr=False)
    may_lack: str | None = None  # matches the body weights that are initialised randomly if they are absent
    folder: Path | None = None  # the local folder that holds its files
    commit: str | None = None  # of a model from the hub
    from_bfloat16: bool = False
    stored_parts: Parts = field(default_factory=dict)  # how its files cut up the weights of its experts
    quantization: Quantization | None = None  # set by hub/quantization.py
    # The remaining fields are set only when an adapter has been applied.
    base: "Pretrained | None" = None  # the checkpoint without the adapter
    adapter_files: tuple[str, Path] | None = None  # the adapter's name and its folder
    lora: Lora | None = None
    token_rows: TokenRows = field(default_factory=dict)
    replaced: frozenset[str] = frozenset()  # the names of the tensors that the adapter replaces in full

    @functools.cached_property
    def config(self) -> Any:
        """The config of the text model, which is the whole one unless the checkpoint has a tower."""
        config = self.whole_config
        if self.has_towers:
            config = towers.text_config(config, self.stored_config)
        stored = self.stored_config.get(towers.TEXT_CONFIG) or self.stored_config
        if stored.get("per_layer_config") and config.model_type != "gemma4_text":
            raise UserError(f"{self.name} has a per_layer_config, which is not supported.")
        return config

    @property
    def has_towers(self) -> bool:
        return self.stored_config.get("model_type") in towers.WITH_TOWERS

    @functools.cached_property
    def whole_config(self) -> Any:
        kind = self.stored_config.get("model_type")
        if kind not in FAMILIES and not self.has_towers:
            supported = ", ".join(sorted([*FAMILIES, *towers.WITH_TOWERS]))
            raise UserError(
                f"{self.name} is a {kind!r} model, which is not supported. Supported: {supported}."
            )
        declared_format(self.stored_config, self.name)  # It refuses the schemes that we cannot read.
        try:
            return transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(self.stored_config))
        except Exception as error:  # transformers' validators raise errors of their own
            raise UserError(f"The config.json of {self.name} is not valid: {error}") from error

    def check_config(self) -> None:
        """Refuses a family or a setting that we cannot run. Needs no tokenizer and no weights."""
        spec = self.architecture(HeadRequest("none")).spec
        # In transformers, is_causal can override any model's attention mask.
        check_setting(self.config, "is_causal", [spec.body.causal])

    def check_shape(self, architecture: Architecture, name: str, wanted: tuple[int, ...]) -> None:
        """`name` is a stored tensor's, and `wanted` the shape of its weight in the model."""
        shape = self.tensors[name].shape
        if architecture.is_transposed(name):
            shape = shape[::-1] if len(wanted) > 1 else (math.prod(shape),)
        if shape != wanted:
            raise UserError(
                f"In {self.name}, {name} has shape {list(shape)}, "
                f"but its config.json calls for {list(wanted)}."
            )

    def check_first_layers(self) -> None:
        """Compares the first layer's shapes with the config, before a wrong size can exhaust the memory."""
        architecture = truncate_architecture(self.architecture(HeadRequest("none")), 1)
        for path, parameter in Transformer(architecture.spec, Tuning()).parameters.items():
            if name := self.find(architecture, str(architecture.name_of(path))):
                self.check_shape(architecture, name, parameter.shape)

    @property
    def notes(self) -> dict[str, Any]:
        notes = self.stored_config.get(NOTES_KEY, {})
        if notes.get("format", EXPORT_FORMAT) > EXPORT_FORMAT:
            raise UserError(f"{self.name} was exported by a newer trainer. Upgrade to load it.")
        return notes

    @functools.cached_property
    def tokenizer_digest(self) -> str:
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        tokenizer = self.tokenizer
        return digest(
            [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.truncation_side]
        )

    @functools.cached_property
    def weight_digests(self) -> list[str]:
        return [file_digest(file) for file in self.weight_files]

    def fingerprint(self) -> str:
        """A digest of the content and not of the path, so that a model may be moved between runs."""
        return digest([self.stored_config, self.tokenizer_digest, self.weight_digests])

    def record_config(self) -> dict[str, Any]:
        """The config of a base or reference model, without its head's keys, for `matches_config`."""
        kept = {key: value for key, value in self.stored_config.items() if key not in _HEAD_KEYS}
        return without_path_keys(kept)

    def matches_config(self, recorded: dict[str, Any], where: str) -> bool:
        """Compares the specs that the configs give, since transformers can write one config in many ways."""
        check_stored_config(recorded, where)
        then = replace(self, stored_config=recorded).architecture(HeadRequest("none"))
        now = self.architecture(HeadRequest("none"))
        return with_dropout(then.spec, 0.0) == with_dropout(now.spec, 0.0)

    def find(self, architecture: Architecture, name: str) -> str | None:
        """Returns the name that a weight is stored under: with or without the prefix, or a tied weight's."""
        twins = [alias for alias, original in architecture.aliases.items() if original == name]
        forms = (form for each in [*twins, name] for form in architecture.forms_of(each))
        return next((form for form in forms if form in self.tensors), None)

    def _describe(self, request: HeadRequest) -> Architecture:
        where = f"The config.json of {self.name}"
        config = self.config
        try:
            architecture = FAMILIES[config.model_type](config, request)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{where} is not valid: {type(error).__name__}: {error}") from error
        check_spec(architecture.spec, where)
        if self.has_towers:
            return towers.with_towers(architecture, self.whole_config.model_type)
        return towers.without_towers(architecture)

    def architecture(self, request: HeadRequest) -> Architecture:
        if request.kind == "bare":
            return self._bare_architecture()
        tied = self._describe(request)
        table = tied.name_of("heads.language.output.weight")
        if "language" not in tied.spec.heads or table is None:
            return tied
        words = str(tied.name_of("decoder.words.weight") or tied.name_of("body.words.weight"))
        stored_table = self.find(tied, table)
        stored_words = self.find(tied, words)
        declared = self.stored_config.get("decoder", self.stored_config).get("tie_word_embeddings", True)
        if stored_table and stored_words:
            # Compare the tensors, since transformers 5 reports every T5 as tied.
            shared = declared and are_equal(self.tensors[stored_table], self.tensors[stored_words])
        elif self.config.model_type == "t5":
            shared = bool(self.tensors) or tied.spec.heads["language"].input_scale != 1
        elif self.config.model_type == "mt5":
            shared = bool(self.tensors) or self.stored_config.get("tie_word_embeddings", False)
        else:
            shared = declared and getattr(self.config, "tie_word_embeddings", True)
        if shared:
            return replace(tied, aliases=tied.aliases | {table: words})
        return self._describe(replace(request, tied=False))

    def _bare_architecture(self) -> Architecture:
        """The architecture as AutoModel saves it. A pooler is never used here, but is kept for the export."""
        architecture = self.architecture(HeadRequest("none")).without_prefix()
        has_prefix = any(architecture.unprefixed(name) != name for name in self.tensors)
        # If the body's names have a prefix, a pooler without one is part of a classifier.
        body = [name for name in self.tensors if not has_prefix or architecture.unprefixed(name) != name]
        poolers = [name for name in body if architecture.unprefixed(name).startswith("pooler.")]
        carried = {architecture.unprefixed(name): self.tensors[name].shape for name in poolers}
        return replace(architecture, carried=carried)

    def has_head(self, kind: str) -> bool:
        """Whether the checkpoint holds a trained output layer for this task's labels."""
        if self.notes.get("head") == kind:
            return True
        architecture = self.architecture(HeadRequest(kind))
        classes = self.stored_config.get("architectures") or [architecture.class_name]
        head = "span" if "span" in architecture.spec.heads else "labels"
        output = str(architecture.name_of(f"heads.{head}.output.weight"))
        # The classes for several tasks give their output layers the same name.
        is_shared = output.startswith(("classifier.", "score."))
        stored_kind = head_kind_of_class(classes[0])
        is_for_other_task = is_shared and stored_kind != kind and stored_kind in LABEL_HEAD_MODULES
        return bool(self.find(architecture, output)) and not is_for_other_task


def exported_dtype(config: dict[str, Any]) -> str:
    """The type that this trainer wrote an export in, even if a user has converted it since."""
    return config.get(NOTES_KEY, {}).get(EXPORT_DTYPE, "float32")


def _came_in_bfloat16(config: dict[str, Any], weight_files: list[Path]) -> bool:
    if exported_dtype(config) == "bfloat16":  # Rounding its weights gave its activations no wider range.
        return bool(config[NOTES_KEY].get(FROM_BFLOAT16))
    return _declares_bfloat16(config) or any(map(holds_bfloat16, weight_files))


def _declares_bfloat16(config: dict[str, Any]) -> bool:
    # transformers 4 wrote `torch_dtype`, and each half of an encoder-decoder has a config of its own.
    dtype = config.get("dtype") or config.get("torch_dtype")
    if dtype == "bfloat16" or config.get(NOTES_KEY, {}).get(FROM_BFLOAT16):
        return True
    return any(_declares_bfloat16(config[half]) for half in NESTED_CONFIGS if half in config)


def range_need(name: str, revision: str | None) -> RangeNeed:
    """Whether a checkpoint needs more range than float16 has. No weights are fetched to find out."""
    config = lookup.stored_config(name, revision)
    spec = Pretrained(name, config).architecture(HeadRequest("none")).spec
    if spec.overflows_float16:
        return RangeNeed.OVERFLOWS_FLOAT16
    folder = Path(name).expanduser()
    weight_files = lookup.weight_files(folder) if folder.is_dir() else []
    return RangeNeed.STORED_IN_BFLOAT16 if _came_in_bfloat16(config, weight_files) else RangeNeed.NONE


def _open_checkpoint(name: str, revision: str | None, with_weights: bool) -> Pretrained:
    Pretrained(name, lookup.stored_config(name, revision)).check_config()
    folder = lookup.locate(name, with_weights, revision)
    weights = lookup.weight_files(folder) if with_weights else []
    if with_weights and not weights:
        raise UserError(
            f"{name} has no model.safetensors or tf_model.h5. Pickled weights (pytorch_model.bin) are never "
            "read, as they can run code: load and save the model once with transformers to convert it. "
            "To train from its config alone, set Model.random_weights=True."
        )
    stored = lookup.read_config(folder / "config.json")
    # Older checkpoints keep their generation settings in config.json.
    generation = folder / "generation_config.json"
    described = Pretrained(name, stored)
    is_transposed = described.architecture(HeadRequest("none")).is_transposed
    tensors, stored_parts = stack_experts(join_quantized(open_tensors(weights), is_transposed, name), name)
    source = Pretrained(
        name,
        stored,
        generation=read_json_object(generation) if generation.exists() else stored,
        tokenizer=open_tokenizer(name, folder, described.whole_config),
        weight_files=weights,
        tensors=tensors,
        stored_parts=stored_parts,
        folder=folder,
        commit=folder.name if lookup.is_on_hub(name) else None,
        from_bfloat16=_came_in_bfloat16(stored, weights),
    )
    source.check_first_layers()
    return source


def _join_encoder_decoder(encoder: Pretrained, decoder: Pretrained) -> Pretrained:
    """An encoder-decoder warm-started from two encoders. Only its cross-attention is new."""
    tokenizer = encoder.tokenizer
    if tokenizer.get_vocab() != decoder.tokenizer.get_vocab():
        raise UserError("Model.name and Model.decoder_name must share one vocabulary.")
    prefix = encoder_decoder.describe_half(encoder.config, HeadRequest("none")).prefix
    tensors = {f"encoder.{name.removeprefix(prefix)}": read for name, read in encoder.tensors.items()}
    prefix = encoder_decoder.describe_half(decoder.config, HeadRequest("none")).prefix
    for name, read in decoder.tensors.items():
        tensors["decoder." + re.sub(r"^(?=embeddings\.|encoder\.)", prefix, name)] = read
    ids = {
        "decoder_start_token_id": tokenizer.cls_token_id,
        "eos_token_id": tokenizer.sep_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    stored = ids | {
        "model_type": "encoder-decoder",
        "is_encoder_decoder": True,
        "encoder": encoder.stored_config,
        "decoder": decoder.stored_config | {"is_decoder": True, "add_cross_attention": True},
    }
    weights = encoder.weight_files + decoder.weight_files
    joined = Pretrained(encoder.name, stored, ids, tokenizer, weights, tensors, may_lack="crossattention")
    return replace(joined, from_bfloat16=encoder.from_bfloat16 or decoder.from_bfloat16)


def open_pretrained(model: settings.Model, with_weights: bool = True) -> Pretrained:
    with_weights = with_weights and not model.random_weights
    if model.name is None:
        raise UserError("Model.name is not set. Add --gin_param='Model.name=\"...\"'.")
    first = _open_checkpoint(model.name, model.revision, with_weights)
    if model.random_weights and first.has_towers:  # There would be no weights for the export's tower.
        first = replace(first, stored_config=json.loads(first.config.to_json_string(use_diff=False)))
    if model.decoder_name is None or first.config.model_type == "encoder-decoder":
        return first  # This may be an exported warm start, opened with the gin file that trained it.
    decoder = _open_checkpoint(model.decoder_name, model.decoder_revision, with_weights)
    return _join_encoder_decoder(first, decoder)
