"""The pad token of a classifier. A decoder pools the last token that is not this one."""

from trainer.tasks.base import Task


def choose_pad_id(task: Task, training: bool) -> int | None:
    """The id that pooling passes over. In training, the tokenizer to export is made to pad with it."""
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
