"""A file a family: each turns a transformers config into an `Architecture`."""

from collections.abc import Callable
from typing import Any

from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.families import albert, bart, bert, distilbert, encoder_decoder, gpt2, llama, roberta, t5

FAMILIES: dict[str, Callable[[Any, HeadRequest], Architecture]] = {
    "albert": albert.describe,
    "bart": bart.describe,
    "bert": bert.describe,
    "distilbert": distilbert.describe,
    "encoder-decoder": encoder_decoder.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "roberta": roberta.describe,
    "t5": t5.describe,
    "xlm-roberta": roberta.describe,
}
