"""Models that are only a config and a toy tokenizer, and data for them. Sizes are all that matter here."""

import json
import random
from pathlib import Path
from typing import Any

import tokenizers
import transformers

_SPECIAL = {"cls": "[CLS]", "pad": "[PAD]", "sep": "[SEP]", "unk": "[UNK]", "mask": "[MASK]"}
_WORDS = [f"w{index}" for index in range(200)]
_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}


def _sizes(layers: int, width: int, heads: int, inner: int, **more: Any) -> dict[str, Any]:
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    return dict(zip(names, (layers, width, heads, inner), strict=True)) | more


_TINY = _sizes(2, 32, 2, 64, vocab_size=256)
_TINY_T5 = {"num_layers": 2, "d_model": 32, "num_heads": 2, "d_kv": 16, "d_ff": 64, "vocab_size": 256}
_XLM_R = {"vocab_size": 250002, "max_position_embeddings": 514, "type_vocab_size": 1}
_LLAMA = {
    "num_key_value_heads": 4,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "attention_dropout": 0.1,
}
_LLAMA_3 = {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 131072}

_NARROW = _sizes(4, 512, 8, 1024, vocab_size=1024, num_key_value_heads=4, head_dim=64)
_DELTA_NET = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_DELTA_NET |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
_GEMMA_4: dict[str, Any] = {"global_head_dim": 128, "num_kv_shared_layers": 2, "sliding_window": 128}
_GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA_4 |= {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 1024}


def _llama(layers: int, width: int, heads: int, num_kv_heads: int, inner: int) -> tuple[str, dict[str, Any]]:
    more = {"num_key_value_heads": num_kv_heads, "vocab_size": 32000, "max_position_embeddings": 4096}
    return "llama", _sizes(layers, width, heads, inner, **more)


# transformers' default configs are BERT-base and GPT-2.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "bert-base": ("bert", {}),
    "bert-large": ("bert", _sizes(24, 1024, 16, 4096)),
    "bert-small": ("bert", _sizes(4, 512, 8, 2048)),
    "narrow-bert": ("bert", _sizes(12, 128, 2, 512, vocab_size=256)),
    "narrow-bert-2": ("bert", _sizes(2, 128, 2, 512, vocab_size=256)),
    "narrow-bert-32": ("bert", _sizes(32, 128, 2, 512, vocab_size=256)),
    "xlm-roberta-large": ("xlm-roberta", _sizes(24, 1024, 16, 4096, **_XLM_R)),
    "gpt2": ("gpt2", {}),
    "llama-small": ("llama", _sizes(12, 768, 12, 2048, **_LLAMA)),  # 113 million weights
    "llama-narrow": _llama(4, 1024, 16, 4, 2816),
    "llama-1b": _llama(22, 2048, 32, 4, 5632),  # TinyLlama's sizes, and then Llama 2's
    "llama-7b": _llama(32, 4096, 32, 32, 11008),
    "llama-13b": _llama(40, 5120, 40, 40, 13824),
    "llama-70b": _llama(80, 8192, 64, 8, 28672),
    "llama3-8b": ("llama", _sizes(32, 4096, 32, 14336, **_LLAMA_3)),
    "llama3-70b": ("llama", _sizes(80, 8192, 64, 28672, **_LLAMA_3)),
    "llama3-shallow": ("llama", _sizes(2, 4096, 32, 14336, **_LLAMA_3) | {"vocab_size": 32768}),
    # Two of the mixture's experts have the weights of the dense model's MLP.
    "narrow-qwen3": ("qwen3", _NARROW),
    "narrow-qwen3-moe": ("qwen3_moe", _NARROW | _EXPERTS),
    "narrow-mixtral": ("mixtral", _NARROW | {"output_router_logits": True}),
    "narrow-qwen3.5": ("qwen3_5_text", _NARROW | _DELTA_NET),
    "narrow-qwen3.5-moe": ("qwen3_5_moe_text", _NARROW | _DELTA_NET | _EXPERTS),
    "narrow-gemma4": ("gemma4_text", _NARROW | _GEMMA_4),
    # transformers' default configs for these are published models' sizes.
    "mixtral-8x7b": ("mixtral", {}),
    "qwen3.5-9b": ("qwen3_5_text", {}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {}),
    "gemma4-default": ("gemma4_text", {}),
    "qwen3-30b-a3b": ("qwen3_moe", _sizes(48, 2048, 32, 6144, head_dim=128, num_experts=128)),
    "tiny-bert": ("bert", _TINY),
    "tiny-albert": ("albert", _TINY | {"embedding_size": 16}),
    "tiny-gpt2": ("gpt2", {"n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 256}),
    "tiny-llama": ("llama", _TINY | {"num_key_value_heads": 1}),
    "tiny-t5": ("t5", _TINY_T5 | {"decoder_start_token_id": 1}),
}


def model(name: str, root: Path) -> str:
    """A folder for Model.name, to be used with Model.random_weights."""
    (kind, sizes), folder = MODELS[name], root / name
    if folder.exists():
        return str(folder)
    transformers.AutoConfig.for_model(kind, **_IDS, **sizes).save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if "bert" in kind:
        backend.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    if kind == "qwen3_5_moe_text":  # transformers gives this type Qwen's tokenizer, whatever was saved.
        pieces = [*_SPECIAL.values(), *"ĠĊaw0123456789"]
        backend = transformers.Qwen3_5Tokenizer(
            {piece: index for index, piece in enumerate(pieces)},
            [],
            unk_token="[UNK]",
            eos_token="[SEP]",
            pad_token="[PAD]",
        ).backend_tokenizer
    roles = {f"{role}_token": token for role, token in _SPECIAL.items()} | {"eos_token": "[SEP]"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles).save_pretrained(folder)
    return str(folder)


def _record(task: str, words: list[str], number: int) -> dict[str, Any]:
    text = " ".join(words)
    if task == "tagging":
        return {"tokens": words, "tags": [("O", "B-x")[len(word) % 2] for word in words]}
    if task == "question_answering":
        answers = {"text": words[:1], "answer_start": [0]}
        return {"id": str(number), "question": words[0], "context": text, "answers": answers}
    if task == "seq2seq":
        return {"prompt": text, "target": text}
    return {"text": text, "label": number % 2}


def data(task: str, root: Path, rows: int, shortest: int, longest: int) -> str:
    """A file for Data.train, of texts with so many words."""
    rng = random.Random(0)
    texts = [rng.choices(_WORDS, k=rng.randint(shortest, longest)) for _ in range(rows)]
    plain = task in ("masked_lm", "causal_lm")
    path = root / f"{task}-{rows}-{shortest}-{longest}.{'txt' if plain else 'jsonl'}"
    lines = (
        " ".join(words) if plain else json.dumps(_record(task, words, number))
        for number, words in enumerate(texts)
    )
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def full_rows(name: str, task: str, root: Path, rows: int, length: int) -> dict[str, Any]:
    """The settings of a job whose every step is `rows` rows of `length` real tokens."""
    return {
        "Run.task": task,
        "Model.name": model(name, root),
        "Model.random_weights": True,
        "Data.train": data(task, root, 4 * rows, length + 8, length + 8),
        "Data.max_length": length,
        "Data.pack": False,
        "Training.batch_size": rows,
        "Training.micro_batch_size": rows,
    }
