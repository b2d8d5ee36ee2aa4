"""A file a family: each turns a transformers config into an `Architecture`."""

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
    gpt2,
    llama,
    mistral,
    modernbert,
    mpnet,
    qwen,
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
    "gemma": gemma.describe_first,
    "gemma2": gemma.describe_second,
    "gemma3_text": gemma.describe_third,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "modernbert": modernbert.describe,
    "mpnet": mpnet.describe,
    "mt5": t5.describe,
    "qwen2": qwen.describe,
    "qwen3": qwen.describe,
    "roberta": roberta.describe,
    "t5": t5.describe,
    "xlm-roberta": roberta.describe,
}
