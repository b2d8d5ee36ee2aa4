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
    gpt2,
    llama,
    modernbert,
    mpnet,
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
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "mistral": llama.describe_mistral,
    "modernbert": modernbert.describe,
    "mpnet": mpnet.describe,
    "mt5": t5.describe,
    "qwen2": llama.describe_qwen,
    "qwen3": llama.describe_qwen,
    "roberta": roberta.describe,
    "t5": t5.describe,
    "xlm-roberta": roberta.describe,
}
