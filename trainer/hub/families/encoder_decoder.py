"""EncoderDecoderModel over BERT or RoBERTa halves, also known as Bert2Bert."""

from typing import Any

from trainer.errors import UserError
from trainer.hub.architecture import Architecture, HeadRequest, select_head
from trainer.hub.families import bert, roberta
from trainer.hub.files.config_checks import check_setting
from trainer.models.spec import ModelSpec

HALVES = {"bert": bert.describe} | dict.fromkeys(["roberta", "xlm-roberta", "camembert"], roberta.describe)


def describe_half(config: Any, request: HeadRequest) -> Architecture:
    return HALVES[check_setting(config, "model_type", HALVES)](config, request)


def describe(config: Any, request: HeadRequest) -> Architecture:
    check_setting(config, "tie_encoder_decoder", [False])
    kind = select_head(config, request, {"seq2seq": "masked_lm", "none": "none"})
    encoder = describe_half(config.encoder, HeadRequest("none"))
    decoder = describe_half(config.decoder, HeadRequest(kind, tied=request.tied))
    width = config.encoder.hidden_size
    if width != config.decoder.hidden_size:
        raise UserError(
            f"The encoder's hidden_size is {width} and the decoder's {config.decoder.hidden_size}. "
            "Only halves of equal width are supported."
        )
    names = {path: "encoder." + name.removeprefix(encoder.prefix) for path, name in encoder.names.items()}
    names |= {path.replace("body.", "decoder."): "decoder." + name for path, name in decoder.names.items()}
    return Architecture(
        spec=ModelSpec(
            body=encoder.spec.body,
            decoder=decoder.spec.body,
            heads=decoder.spec.heads,
            init_std=decoder.spec.init_std,
        ),
        class_name="EncoderDecoderModel",
        prefix="",
        names=names,
        aliases={f"decoder.{alias}": f"decoder.{name}" for alias, name in decoder.aliases.items()},
        carried={"encoder.pooler.dense.weight": (width, width), "encoder.pooler.dense.bias": (width,)},
    )
