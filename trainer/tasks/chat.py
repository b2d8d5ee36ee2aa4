"""Conversations, written out by the tokenizer's chat template."""

from typing import Any

import jinja2

from trainer.errors import UserError
from trainer.tasks.encoding import Encoder

Messages = list[dict[str, Any]]


def checked_messages(cell: Any, where: str) -> Messages:
    def is_message(item: Any) -> bool:
        return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))

    if not (isinstance(cell, list) and cell and all(map(is_message, cell))):
        raise UserError(f'{where}: messages must be a list of {{"role": "...", "content": "..."}}.')
    return cell


def _written(encoder: Encoder, messages: Messages, where: str, prompting: bool = False) -> str:
    if not encoder.tokenizer.chat_template:
        raise UserError(
            f"{where} holds messages, but the model's tokenizer has no chat template. "
            "Use an instruction-tuned checkpoint, or prompt and target columns."
        )
    try:
        return encoder.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=prompting
        )
    except (jinja2.TemplateError, ValueError) as error:
        raise UserError(f"{where}: the chat template refuses these messages: {error}") from error


def prompt_ids(encoder: Encoder, messages: Messages, where: str) -> list[int]:
    """The conversation up to the assistant's next turn. A final reply is left out."""
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    return encoder.ids([_written(encoder, asked, where, prompting=True)])[0]


def ids_and_replies(encoder: Encoder, messages: Messages, where: str) -> tuple[list[int], list[bool]]:
    """The conversation's ids, and which of them the assistant said."""
    whole, replies = _written(encoder, messages, where), []
    for place, message in enumerate(messages):
        if message["role"] == "assistant" and place:
            before = _written(encoder, messages[:place], where, prompting=True)
            through = _written(encoder, messages[: place + 1], where)
            if not (whole.startswith(through) and through.startswith(before)):
                raise UserError(
                    f"{where}: this chat template rewrites earlier turns, so the assistant's part cannot be "
                    "told apart. Use prompt and target columns."
                )
            replies.append((len(before), len(through)))
    if not replies:
        raise UserError(f"{where} has no assistant reply to learn from.")
    (encoding,) = encoder.whole([whole])
    return encoding.ids, [any(start < end <= stop for start, stop in replies) for _, end in encoding.offsets]
