"""Reads and writes a sentence-transformers checkpoint's modules: pooling, further layers and prompts."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.errors import UserError
from trainer.hub.adapters import reading
from trainer.hub.files.download import download
from trainer.hub.files.json_files import read_json
from trainer.hub.files.lookup import is_on_hub
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_transformers import layers
from trainer.hub.sentence_transformers.layers import Unsupported
from trainer.models.spec import PooledLayerSpec

MODULES_FILE = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# The first of these that exists counts. The others are the names that early checkpoints gave it.
_TEXT_CONFIGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_SWITCH = "pooling_mode_"
# Maps our name for each pooling to its boolean key, which every version of that library reads.
# Several poolings are concatenated in this order.
_SWITCHES = {
    "first": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "last": "lasttoken",
}
_OUR_NAMES = {switch: name for name, switch in _SWITCHES.items()} | {"cls": "first"}
_IMPLEMENTED = ("max_seq_length", "do_lower_case")
_HARMLESS = ("module_output_name", "unpad_inputs")
_MAX_MODULES = 64  # also limits poolings, so that a malformed file cannot ask for a huge model


@dataclass(frozen=True)
class SentenceModules:
    """The defaults, such as mean pooling, apply to a checkpoint that has no modules.json."""

    poolings: list[str] = field(default_factory=lambda: ["mean"])  # several are concatenated
    pools_prompt: bool = True
    layers: dict[str, PooledLayerSpec] = field(default_factory=dict)  # by their folders in an export
    weight_files: dict[str, Path] = field(default_factory=dict)  # of those layers
    kept_dimensions: int | None = None  # truncate_dim: how many leading dimensions are output
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    similarity: str = "cosine"
    unsupported: list[str] = field(default_factory=list)  # features that we lack, worded for a message

    def vector_width(self, token_width: int) -> int:
        """Returns the size of the embedding after the last layer."""
        return [token_width * len(self.poolings), *(each.outputs for each in self.layers.values())][-1]

    @property
    def is_normalised(self) -> bool:
        kinds = [layer.kind for layer in self.layers.values() if layer.kind != "Dropout"]
        return kinds[-1:] == ["Normalize"]

    def files(self, token_width: int) -> dict[str, Any]:
        """The JSON files of an export, by path."""
        kinds = {"": "Transformer", "1_Pooling": "Pooling"}
        kinds |= {folder: layer.kind for folder, layer in self.layers.items()}
        listing = [
            {"idx": index, "name": str(index), "path": folder, "type": f"sentence_transformers.models.{kind}"}
            for index, (folder, kind) in enumerate(kinds.items())
        ]
        model: dict[str, Any] = {
            "prompts": self.prompts,
            "default_prompt_name": self.default_prompt,
            "similarity_fn_name": self.similarity,
        }
        if self.kept_dimensions:
            model["truncate_dim"] = self.kept_dimensions
        configs = {"1_Pooling": self._format_pooling(token_width)}
        configs |= {folder: layers.format_layer(layer) for folder, layer in self.layers.items()}
        return {
            MODULES_FILE: listing,
            _TEXT_CONFIGS[0]: {"max_seq_length": self.max_length, "do_lower_case": self.lower_case},
            MODEL_CONFIG: model,
        } | {f"{folder}/config.json": config for folder, config in configs.items() if config}

    def _format_pooling(self, token_width: int) -> dict[str, Any]:
        modes: dict[str, Any]
        if self.poolings == [name for name in _SWITCHES if name in self.poolings]:
            modes = {_SWITCH + switch: name in self.poolings for name, switch in _SWITCHES.items()}
        else:
            theirs = {"first": "cls", "last": "lasttoken"}
            modes = {"pooling_mode": [theirs.get(name, name) for name in self.poolings]}
        return {"word_embedding_dimension": token_width, **modes, "include_prompt": self.pools_prompt}


@dataclass(frozen=True)
class _Checkpoint:
    """A model or an adapter that has a modules.json."""

    name: str
    folder: Path
    token_width: int
    with_weights: bool

    def locate_file(self, module: dict[str, Any], file: str) -> Path:
        """The hub's files in a module's folder are fetched only now. The file may not exist."""
        path = f"{PurePosixPath(module['path']).name}/{file}".removeprefix("/")
        if is_on_hub(self.name) and not (self.folder / path).exists():
            folder = download(self.name, self.folder.name, [path], in_subfolders=True, first=MODULES_FILE)
            return folder / path
        return self.folder / path

    def read_config(self, *names: str) -> dict[str, Any]:
        """Reads the first of these files that exists."""
        files = (self.folder / name for name in names)
        return next((read_json(file) for file in files if file.exists()), {})


def read_sentence_modules(source: Pretrained, token_width: int) -> SentenceModules:
    """An adapter's own modules take the place of its base model's."""
    places = [source.adapter_files, source.folder and (source.name, source.folder)]
    checkpoints = (_Checkpoint(*place, token_width, bool(source.tensors)) for place in places if place)
    found = next((each for each in checkpoints if (each.folder / MODULES_FILE).exists()), None)
    if found is None:
        return SentenceModules()
    try:
        modules = _add_settings(_read_listing(found), found, source)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"The sentence-transformers files of {found.name} ({MODULES_FILE} and those that it lists) "
            f"are not valid: {error!r}. Download or save the model again."
        ) from error
    adapter_folder = source.adapter_files[1] if source.adapter_files else found.folder
    if adapter_folder != found.folder and (adapter_folder / reading.NOTES).exists():
        return replace(modules, max_length=None)  # The adapter's notes have the length of its training.
    return modules


def _read_listing(checkpoint: _Checkpoint) -> SentenceModules:
    listed: Any = read_json(checkpoint.folder / MODULES_FILE)
    if len(listed) > _MAX_MODULES:
        raise ValueError(f"there are {len(listed):,} modules")
    modules = SentenceModules()
    is_pooled = False
    try:
        for module in listed:
            package, _, kind = module["type"].rpartition(".")
            if package.partition(".")[0] != "sentence_transformers":
                raise Unsupported(f"the module {module['type']}")  # the checkpoint's own code
            if kind == "Pooling" and not is_pooled:
                modules = _parse_pooling(read_json(checkpoint.locate_file(module, "config.json")))
                is_pooled = True
            elif kind in layers.KINDS and is_pooled:
                modules = _add_layer(modules, checkpoint, module, kind)
            elif kind in ("Pooling", *layers.KINDS):
                raise Unsupported(f"the module {kind} {'twice' if is_pooled else 'before any pooling'}")
            elif kind != "Transformer":
                raise Unsupported(f"the module {kind}")
    except Unsupported as error:
        return replace(modules, unsupported=[str(error)])
    return modules


def _parse_pooling(config: dict[str, Any]) -> SentenceModules:
    switches = dict.fromkeys([*(_SWITCH + switch for switch in _SWITCHES.values()), *config])
    switched_on = [
        key.removeprefix(_SWITCH) for key in switches if key.startswith(_SWITCH) and config.get(key)
    ]
    modes = config.get("pooling_mode") or switched_on or "mean"
    poolings = [_OUR_NAMES.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]
    if len(poolings) > _MAX_MODULES:
        raise ValueError(f"there are {len(poolings):,} poolings")
    for mode in poolings:
        if mode not in _SWITCHES:
            raise Unsupported(f"the pooling {mode}")
    return SentenceModules(poolings, pools_prompt=bool(config.get("include_prompt", True)))


def _add_layer(modules: SentenceModules, checkpoint: _Checkpoint, module: Any, kind: str) -> SentenceModules:
    file = checkpoint.locate_file(module, "config.json")
    config = {} if kind == "Normalize" and not file.exists() else read_json(file)
    layer = layers.parse_layer(kind, config, modules.vector_width(checkpoint.token_width))
    name = f"{len(modules.layers) + 2}_{kind}"  # The transformer and the pooling come first.
    weight_files = dict(modules.weight_files)
    if checkpoint.with_weights and layers.list_weight_shapes(layer):
        weight_files[name] = checkpoint.locate_file(module, layers.WEIGHTS)
    return replace(modules, layers=modules.layers | {name: layer}, weight_files=weight_files)


def _add_settings(modules: SentenceModules, checkpoint: _Checkpoint, source: Pretrained) -> SentenceModules:
    texts = checkpoint.read_config(*_TEXT_CONFIGS)
    model = checkpoint.read_config(MODEL_CONFIG)
    prompts = {name: prompt or "" for name, prompt in (model.get("prompts") or {}).items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise ValueError("a prompt is no text")
    default_prompt = model.get("default_prompt_name")
    if default_prompt not in (None, "query", "document", *prompts):
        raise ValueError(f"default_prompt_name is {default_prompt!r}, but there is no such prompt")
    unsupported = [f"the setting {name}" for name in _list_other_settings(texts)]
    if model.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        unsupported = [f"the model type {model['model_type']}"]
    return replace(
        modules,
        kept_dimensions=_read_count(model, "truncate_dim"),
        max_length=_read_count(texts, "max_seq_length") or _find_tokenizer_limit(source),
        lower_case=bool(texts.get("do_lower_case")),
        prompts=prompts,
        default_prompt=default_prompt,
        similarity=str(model.get("similarity_fn_name") or "cosine"),
        unsupported=unsupported + modules.unsupported,
    )


def _read_count(config: dict[str, Any], key: str) -> int | None:
    count = config.get(key)
    if count is not None and not (isinstance(count, int) and count > 0):
        raise ValueError(f"{key} is {count!r}")
    return count


def _find_tokenizer_limit(source: Pretrained) -> int | None:
    """Newer checkpoints keep their length with the tokenizer, whose "no limit" is a huge number."""
    stated = source.tokenizer.model_max_length
    return int(stated) if stated < 2**31 else getattr(source.config, "max_position_embeddings", None)


def _list_other_settings(texts: dict[str, Any]) -> list[str]:
    """Lists the settings that we do not implement and that would change how a text is encoded."""
    plain = {
        "transformer_task": texts.get("transformer_task") == "feature-extraction",
        "modality_config": list(texts.get("modality_config") or ()) == ["text"],
    }
    known = (*_IMPLEMENTED, *_HARMLESS)
    return [name for name, value in texts.items() if value and name not in known and not plain.get(name)]
