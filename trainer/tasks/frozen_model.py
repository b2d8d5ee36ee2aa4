"""Whether a frozen model can read the tokens of the model that learns from it."""

from trainer.errors import UserError
from trainer.tasks.base import Task

# Equal vocabularies may still differ in case, accents, digits or spacing.
_PROBES = ["The Café sold 1,234 crêpes, didn't it?", "unbelievably", "  two  spaces\n中文 🙂"]


def check_same_tokenizer(own: Task, frozen: Task, parameter: str) -> None:
    ours = own.encoder
    theirs = frozen.encoder
    named = f"{frozen.source.name} ({parameter})"
    if ours.tokenizer.get_vocab() != theirs.tokenizer.get_vocab():
        raise UserError(
            f"{named} has another vocabulary than {own.source.name}, but this task compares them token by "
            "token. Choose two models with the same tokenizer."
        )
    if ours.ids(_PROBES) != theirs.ids(_PROBES):
        raise UserError(
            f"The tokenizer of {named} splits texts otherwise than that of {own.source.name}, but this task "
            "compares them token by token. Choose two models with the same tokenizer."
        )
    limit = theirs.spec.body.max_length
    if limit and limit < ours.max_length:
        raise UserError(f"{named} takes at most {limit} tokens. Set Data.max_length to that or less.")
