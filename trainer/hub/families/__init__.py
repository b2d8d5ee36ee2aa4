"""The supported model families. Each turns a transformers config into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import (
    albert,
    bart,
    bert,
    deberta,
    distilbert,
    electra,
    encoder_decoder,
    gemma,
    gemma4,
    gpt2,
    llama,
    modernbert,
    moe,
    mpnet,
    qwen3_5,
    roberta,
    t5,
)

FAMILIES: dict[str, Callable[[Any, HeadRequest], Architecture]] = {
    "albert": albert.describe,
    "bart": bart.describe,
    "bert": bert.describe,
    "camembert": roberta.describe,
    "deberta-v2": deberta.describe,
    "distilbert": distilbert.describe,
    "electra": electra.describe,
    "encoder-decoder": encoder_decoder.describe,
    "gemma": gemma.describe_gemma1,
    "gemma2": gemma.describe_gemma2,
    "gemma3_text": gemma.describe_gemma3,
    "gemma4_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": llama.describe_mistral,
    "mixtral": moe.describe_mixtral,
    "modernbert": modernbert.describe,
    "mpnet": mpnet.describe,
    "mt5": t5.describe,
    "qwen2": llama.describe_qwen,
    "qwen3": llama.describe_qwen,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": moe.describe_qwen3_5,
    "qwen3_moe": moe.describe_qwen3,
    "roberta": roberta.describe,
    "t5": t5.describe,
    "xlm-roberta": roberta.describe,
}
