"""What a sentence-transformers checkpoint does to its texts and token vectors, read and written."""

from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from trainer import storage
from trainer.errors import UserError
from trainer.hub.download import download
from trainer.hub.json_files import read_json
from trainer.hub.pretrained import Pretrained

_LISTING = "modules.json"
_MODEL_CONFIG = "config_sentence_transformers.json"
_TEXT_CONFIG = "sentence_bert_config.json"
_SWITCH = "pooling_mode_"
# Our name for each pooling, and its older switch, which every release of that library reads.
# Their order is that in which several are joined.
_SWITCHES = {
    "first": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "last": "lasttoken",
}
_OUR_NAMES = {switch: name for name, switch in _SWITCHES.items()} | {"cls": "first"}
_HARMLESS = ("max_seq_length", "module_output_name", "unpad_inputs")


@dataclass(frozen=True)
class SentenceModules:
    """The default is that of any other checkpoint."""

    poolings: list[str] = field(default_factory=list)  # several are joined end to end
    later: list[str] = field(default_factory=list)  # the kinds of module that follow, such as Normalize
    pools_prompt: bool = True
    max_length: int | None = None
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # its name
    other_settings: list[str] = field(default_factory=list)  # which change how a text is read

    def lacking(self) -> list[str]:
        """What it asks for that we cannot do."""
        modules = [f"the module {kind}" for kind in self.later if kind != "Normalize"]
        poolings = [f"the pooling {mode}" for mode in self.poolings if mode not in _SWITCHES]
        return modules + poolings + [f"the setting {name}" for name in self.other_settings]

    def prompt(self, *names: str) -> str:
        """The first of those that it has, or else its default."""
        return next(filter(None, map(self.prompts.get, [*names, self.default_prompt or ""])), "")

    def with_one_prompt(self, prompt: str) -> "SentenceModules":
        return replace(self, prompts=dict.fromkeys(("query", "document"), prompt), default_prompt="query")

    def files(self, width: int) -> dict[str, Any]:
        """By path."""
        folders = {"Transformer": "", "Pooling": "1_Pooling"} | dict.fromkeys(self.later, "2_Normalize")
        pooling: dict[str, Any] = {
            _SWITCH + switch: name in self.poolings for name, switch in _SWITCHES.items()
        }
        if self.poolings != [name for name in _SWITCHES if name in self.poolings]:
            theirs = {"first": "cls", "last": "lasttoken"}
            pooling = {"pooling_mode": [theirs.get(name, name) for name in self.poolings]}
        return {
            _LISTING: [
                {
                    "idx": index,
                    "name": str(index),
                    "path": path,
                    "type": f"sentence_transformers.models.{kind}",
                }
                for index, (kind, path) in enumerate(folders.items())
            ],
            "1_Pooling/config.json": {
                "word_embedding_dimension": width,
                **pooling,
                "include_prompt": self.pools_prompt,
            },
            _TEXT_CONFIG: {"max_seq_length": self.max_length, "do_lower_case": False},
            _MODEL_CONFIG: {
                "prompts": self.prompts,
                "default_prompt_name": self.default_prompt,
                "similarity_fn_name": "cosine",
            },
        }


def sentence_modules(source: Pretrained) -> SentenceModules:
    if source.folder is None or not (source.folder / _LISTING).exists():
        return SentenceModules()
    try:
        return _read(source, source.folder)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(
            f"The sentence-transformers files of {source.name} ({_LISTING} and those that it lists) are not "
            f"valid: {error!r}. Download or save the model again."
        ) from error


def _read(source: Pretrained, folder: Path) -> SentenceModules:
    listed: Any = read_json(folder / _LISTING)
    poolings = []
    later = []
    pools_prompt = True
    for module in listed:
        package, _, kind = module["type"].rpartition(".")
        if not package.startswith("sentence_transformers"):
            later.append(module["type"])  # the checkpoint's own code, whatever it is called
        elif kind == "Pooling":
            config = _pooling_config(source.name, folder, module["path"])
            poolings += _poolings(config)
            pools_prompt = config.get("include_prompt", True)
        elif kind != "Transformer":
            later.append(kind)
    texts, model = (
        read_json(folder / name) if (folder / name).exists() else {} for name in (_TEXT_CONFIG, _MODEL_CONFIG)
    )
    # Newer releases keep the length with the tokenizer, whose "no limit" is a huge number.
    stated = source.tokenizer.model_max_length
    return SentenceModules(
        poolings,
        later,
        pools_prompt,
        max_length=texts.get("max_seq_length") or (stated if stated < 2**31 else None),
        prompts={name: str(prompt or "") for name, prompt in (model.get("prompts") or {}).items()},
        default_prompt=model.get("default_prompt_name"),
        other_settings=_other_settings(texts) + ["truncate_dim"] * bool(model.get("truncate_dim")),
    )


def _other_settings(texts: dict[str, Any]) -> list[str]:
    plain = {
        "transformer_task": texts.get("transformer_task") == "feature-extraction",
        "modality_config": list(texts.get("modality_config") or ()) == ["text"],
    }
    return [name for name, value in texts.items() if value and name not in _HARMLESS and not plain.get(name)]


def _pooling_config(model: str, folder: Path, subfolder: str) -> dict[str, Any]:
    name = f"{PurePosixPath(subfolder).name}/config.json"
    on_hub = not storage.is_remote(model) and not Path(model).expanduser().exists()
    if on_hub and not (folder / name).exists():
        folder = download(model, folder.name, [name], in_subfolders=True)
    return read_json(folder / name)


def _poolings(config: dict[str, Any]) -> list[str]:
    switches = dict.fromkeys([*(_SWITCH + switch for switch in _SWITCHES.values()), *config])
    switched_on = [
        key.removeprefix(_SWITCH) for key in switches if key.startswith(_SWITCH) and config.get(key)
    ]
    modes = config.get("pooling_mode") or switched_on or "mean"
    return [_OUR_NAMES.get(mode, mode) for mode in ([modes] if isinstance(modes, str) else modes)]
