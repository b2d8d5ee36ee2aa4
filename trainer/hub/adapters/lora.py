"""A training job's LoRA configuration: from its settings, or from the adapter that it continues."""

import math
from dataclasses import replace

from trainer import config
from trainer.errors import UserError
from trainer.hub.adapters import targets
from trainer.hub.adapters.reading import Adapter
from trainer.hub.architecture import Architecture
from trainer.hub.pretrained import Pretrained
from trainer.layers.parameters import Lora


def new_lora(options: config.Model, architecture: Architecture) -> Lora | None:
    rank = options.lora_rank
    if not rank:
        # A rank of 0 switches a recipe's LoRA off on purpose.
        if rank is None and (options.lora_targets is not None or options.lora_dropout):
            raise UserError("Model.lora_targets and Model.lora_dropout need adapters. Set Model.lora_rank.")
        return None
    paths = None if options.lora_targets is None else targets.select_paths(architecture, options.lora_targets)
    return Lora(rank, (options.lora_alpha or rank) / rank, options.lora_dropout or 0.0, paths)


def continued_lora(
    options: config.Model, architecture: Architecture, source: Pretrained, adapter: Adapter
) -> Lora:
    if options.trainable_layers is not None:
        raise UserError("Model.adapter trains the layers that it adapts. Set Model.trainable_layers=None.")
    lora = source.lora
    assert lora is not None
    wanted = options.lora_targets
    disagrees = {
        "lora_rank": options.lora_rank not in (None, lora.rank),
        "lora_alpha": options.lora_alpha and not math.isclose(options.lora_alpha, lora.scale * lora.rank),
        "lora_targets": wanted is not None and targets.select_paths(architecture, wanted) != lora.targets,
    }
    if name := next((name for name, differs in disagrees.items() if differs), None):
        raise UserError(
            f"Model.{name} is {getattr(options, name)!r}, but {adapter.name} was made with another. "
            f"Set Model.{name}=None to take the adapter's."
        )
    return replace(
        lora,
        dropout=lora.dropout if options.lora_dropout is None else options.lora_dropout,
        trained_tables=lora.trained_tables if options.unfreeze_embeddings else frozenset(),
    )
