"""Runs a sequence classification head as transformers does, with the same token pooled."""

import tensorflow as tf

from trainer.layers.dropout import DropoutRng
from trainer.models import pooling
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Task


def choose_pad_id(task: Task, training: bool) -> int | None:
    """Returns the id that a decoder's pooling skips. The exported tokenizer is made to pad with it."""
    stored = getattr(task.source.config, "pad_token_id", None)
    if not training:
        return stored
    encoder = task.encoder
    if not encoder.spec.pools_last:
        return encoder.end_id if stored is None else stored
    # PyTorch refuses a batch without a pad id, and pools padding if the tokenizer pads with another.
    tokenizer = encoder.tokenizer
    known = range(min(encoder.spec.body.vocabulary, len(tokenizer)))
    choices = [tokenizer.pad_token_id, stored, encoder.end_id]
    pad_id = next((choice for choice in choices if choice is not None and choice in known), None)
    if pad_id is not None and pad_id != tokenizer.pad_token_id:
        # Naming an ordinary word as the pad token would change how texts are split.
        if pad_id not in tokenizer.added_tokens_decoder:
            pad_id = encoder.end_id
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    # Padding on the left would shift the positions. The side is saved only if `init_kwargs` has it.
    tokenizer.padding_side = "right"
    tokenizer.init_kwargs["padding_side"] = "right"
    return pad_id


def sequence_logits(model: Transformer, batch: Batch, noise: DropoutRng, pad_id: int | None) -> tf.Tensor:
    """[examples, labels]."""
    head = model.heads["labels"]
    if model.spec.pools_last and pad_id is not None:
        batch = batch.replace(last_token_indices=pooling.last_before_padding(batch, pad_id))
    if head.spec.mean_pooled:
        pooled = pooling.pool("mean", model(batch=batch, noise=noise), batch)
    else:
        pooled = model(batch=batch, noise=noise, read=model.example_cells(batch))
    return head(pooled, noise=noise.over(batch.example_ids))
