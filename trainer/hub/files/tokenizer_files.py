"""Opens the tokenizer in a checkpoint's folder, once its files are known to be of a sane size."""

from pathlib import Path
from typing import Any

import transformers

from trainer.config.value_types import number
from trainer.errors import TrainerError, UserError
from trainer.hub.files.config_checks import MAX_VOCABULARY
from trainer.hub.files.json_files import (
    CONFIG_LIMIT,
    FileLimit,
    check_types,
    parse_json,
    read_json_object,
    read_limited,
)

# A vocabulary of a million tokens takes about 60 MiB and three million values.
_VOCABULARY_LIMIT = FileLimit(bytes=96 * 2**20, values=5 * 10**6)
_JSON_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")
_OTHER_FILES = (
    *("vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_SETTINGS_TYPES = {
    "chat_template": str | dict[str, str] | list[dict[str, str]] | None,
    "model_max_length": number(0, 1e40) | None,
    "added_tokens_decoder": dict[str, dict],
}


def _check_token_ids(path: Path) -> None:
    """The tokenizers library makes a list as long as the largest id."""
    content = parse_json(path, _VOCABULARY_LIMIT)
    if path.name == "tokenizer.json":
        vocabulary = content["model"]["vocab"]
        ids = [token["id"] for token in content.get("added_tokens") or []]
        # A Unigram model lists its pieces, and has no ids of its own.
        ids += vocabulary.values() if isinstance(vocabulary, dict) else []
    else:
        ids = list(content.values())
    if (largest := max(ids, default=0)) >= MAX_VOCABULARY:
        raise UserError(f"{path} has the token id {largest:,}. Ids must be below {MAX_VOCABULARY:,}.")


def _check_files(folder: Path) -> None:
    def find(patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in folder.glob(pattern)]

    for path in find(_SETTINGS_FILES):
        check_types(read_json_object(path), _SETTINGS_TYPES, str(path))
    for path in find(_OTHER_FILES):
        read_limited(path, CONFIG_LIMIT)
    for path in find(_JSON_VOCABULARIES):
        _check_token_ids(path)


def open_tokenizer(name: str, folder: Path, config: Any) -> Any:
    try:
        _check_files(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        backend.encode("", "")  # A faulty post-processor shows only when it is used.
    except (TrainerError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The errors are as varied as the files, and Rust's panic is no Exception.
        raise UserError(f"Cannot load the tokenizer of {name}: {type(error).__name__}: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{name} has no usable tokenizer. Save one into it with tokenizer.save_pretrained.")
    return tokenizer
