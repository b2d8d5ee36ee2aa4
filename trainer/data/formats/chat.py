"""Converts conversations in OpenAI's or ShareGPT's format to the messages that a chat template takes."""

import contextlib
import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.data.readers.cells import as_text, parse_literal, short_repr
from trainer.data.split import Split
from trainer.errors import UserError

Message = dict[str, Any]

_ROLE_KEYS = ("role", "from")
CONTENT_KEYS = ("content", "value", "text")
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_ROLES = {
    "system": "system",
    "tool": "tool",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # their content is the call, as JSON
_WRITTEN_RECORDS = re.compile(r"\s*\[\s*\{")
# transformers takes these as its own arguments, not as variables for the template.
_RESERVED_KWARGS = (
    *("messages", "conversations", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    loss_mask: list[bool]  # whether each message is trained on
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as `tools`

    def then(self, other: "Conversation") -> "Conversation":
        variables = self.variables | other.variables
        return Conversation(self.messages + other.messages, self.loss_mask + other.loss_mask, variables)

    def with_message(self, index: int, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages[:index], message, *self.messages[index + 1 :]])

    def first(self, count: int) -> "Conversation":
        return replace(self, messages=self.messages[:count], loss_mask=self.loss_mask[:count])

    def after(self, count: int) -> "Conversation":
        return replace(self, messages=self.messages[count:], loss_mask=self.loss_mask[count:])

    def without_loss(self) -> "Conversation":
        return replace(self, loss_mask=[False] * len(self.messages))


def make_turn(role: str, content: str) -> Conversation:
    return Conversation([{"role": role, "content": content}], [role == "assistant"])


def write_turns(messages: list[Message]) -> str:
    """For people to read."""
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in messages)


def list_reasoning(message: Message) -> list[str]:
    """A turn's reasoning texts, without repeats: some servers store the same one under two keys."""
    texts = (as_text(message.get(key)) for key in THOUGHT_KEYS)
    return list(dict.fromkeys(text for text in texts if text.strip()))


def check_template_kwargs(cell: Any, name: str) -> dict[str, Any]:
    """Parses and checks extra variables for a chat template, from a setting or a cell."""
    if not isinstance(cell, dict) and not as_text(cell).strip():
        return {}
    kwargs = parse_literal(cell) if isinstance(cell, str) else cell
    if not (isinstance(kwargs, dict) and all(isinstance(key, str) for key in kwargs)):
        raise UserError(
            f'{name} must be a record such as {{"enable_thinking": False}}, not {short_repr(cell)}.'
        )
    if reserved := [key for key in kwargs if key in _RESERVED_KWARGS]:
        raise UserError(
            f'{name} sets "{reserved[0]}", which is not a variable of the chat template. Remove it.'
        )
    return kwargs


def parse_json(value: Any) -> Any:
    """Parses a text that is JSON. Anything else is unchanged."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def parse_records(cell: Any) -> Any:
    """Parses a list of records that was saved as text, as in a CSV file. Other cells are unchanged."""
    return parse_literal(cell) if isinstance(cell, str) and _WRITTEN_RECORDS.match(cell) else cell


def looks_like_records(cell: Any) -> bool:
    return isinstance(cell, list) or _WRITTEN_RECORDS.match(as_text(cell)) is not None


def is_conversation(cell: Any) -> bool:
    turns = parse_records(cell)
    if not (isinstance(turns, list) and turns and isinstance(turns[0], dict)):
        return False
    names_a_speaker = any(key in turns[0] for key in _ROLE_KEYS)
    return names_a_speaker and any(key in turns[0] for key in (*CONTENT_KEYS, "tool_calls"))


def has_request(cell: Any) -> bool:
    """Whether these turns include a user's."""
    stored = parse_records(cell) if is_conversation(cell) else []
    speakers = [turn.get(key) for turn in stored if isinstance(turn, dict) for key in _ROLE_KEYS]
    return any(_ROLES.get(str(speaker).lower()) == "user" for speaker in speakers)


def _pop_first(turn: Message, keys: tuple[str, ...]) -> Any:
    """Removes the first of these keys that the turn has, and gives its value."""
    return next((turn.pop(key) for key in keys if key in turn), None)


def _is_text_part(part: Any) -> bool:
    is_text = isinstance(part, dict) and str(part.get("type", "text")).endswith("text")
    return is_text and isinstance(part.get("text"), str)


def _read_content(content: Any, role: str, where: str) -> str:
    if not isinstance(content, list | dict):
        return as_text(content)
    parts = content if isinstance(content, list) else [content]
    if all(map(_is_text_part, parts)):
        return "".join(part["text"] for part in parts)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    kinds = {str(part.get("type")) for part in parts if isinstance(part, dict) and "type" in part}
    found = ", ".join(sorted(kinds - {"text"})) or short_repr(content)
    raise UserError(f"{where}: a turn's content holds {found}, but only text can be used. Remove the rest.")


def _read_tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(calls, str):
        try:
            calls = json.loads(calls)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}: the tool call {short_repr(calls)} is not JSON ({error}).") from error
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) for call in calls):
        raise UserError(f'{where}: a tool call needs "name" and "arguments", but found {short_repr(calls)}.')
    return calls


def _read_loss_weight(turn: Message, role: str, where: str, split: Split) -> bool:
    """Whether to train on this turn. Removes the key that says so, if there is one."""
    key = next((key for key in _WEIGHT_KEYS if key in turn), None)
    if key is None:
        return role == "assistant"
    weight = turn.pop(key)
    if split.labelled and weight not in (0, 1):
        raise UserError(
            f'{where}: a turn\'s "{key}" is {short_repr(weight)}, but a turn is either learnt (1) or not (0).'
        )
    if split.labelled and weight == 1 and role != "assistant":
        split.notice(f'{split.path} has {role} turns with a "{key}" of 1, but only replies are learnt.')
    return role == "assistant" and weight != 0


def _read_turn(stored: Any, where: str, split: Split) -> Conversation:
    """A conversation of this one turn, or an empty one for a system prompt that is null."""
    present = stored.items() if isinstance(stored, dict) else ()
    turn = {key: value for key, value in present if value is not None and value != []}
    is_sharegpt = "role" not in turn
    speaker = _pop_first(turn, _ROLE_KEYS)
    if not isinstance(speaker, str) or not stored.keys() & {*CONTENT_KEYS, "tool_calls", "function_call"}:
        raise UserError(
            f'{where}: messages must be a list of {{"role": "...", "content": "..."}}, or of '
            f'{{"from": "...", "value": "..."}}, but one is {short_repr(stored)}.'
        )
    content = _pop_first(turn, CONTENT_KEYS)
    role = _ROLES.get(speaker.lower(), speaker)
    if speaker.lower() in _CALLING_ROLES:
        role = "assistant"
        turn["function_call"] = content
        content = None
    elif is_sharegpt and speaker.lower() not in _ROLES:
        raise UserError(
            f"{where}: a turn of these conversations is from {short_repr(speaker)}, who may or may not be "
            'the assistant. Use "human", "gpt", "system", "function_call" or "observation".'
        )
    if turn.get("tool_calls"):
        turn["tool_calls"] = _read_tool_calls(turn["tool_calls"], where)
    elif "function_call" in turn:  # OpenAI's older format
        calls = _read_tool_calls(turn.pop("function_call"), where)
        turn["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    has_loss = _read_loss_weight(turn, role, where, split)
    if content is None and role == "system":
        return Conversation([], [])
    if content is None and has_loss and split.labelled and not turn.get("tool_calls"):
        raise UserError(f"{where}: a reply has null content and no tool calls. Fill it in, or remove it.")
    # Null becomes "", since many templates fail on a turn that has no content.
    return Conversation([{"role": role, "content": _read_content(content, role, where)} | turn], [has_loss])


def read_conversation(cell: Any, where: str, split: Split) -> Conversation:
    stored = parse_records(cell)
    if not (isinstance(stored, list) and stored):
        raise UserError(
            f'{where}: messages must be a list of {{"role": "...", "content": "..."}}, '
            f"not {short_repr(cell)}."
        )
    turns = [_read_turn(each, where, split) for each in stored]
    messages = [message for turn in turns for message in turn.messages]
    if not messages:
        raise UserError(f"{where}: these messages are all empty. Fill them in, or remove the row.")
    return Conversation(messages, [has_loss for turn in turns for has_loss in turn.loss_mask])


def to_cell(conversation: Conversation) -> list[Message]:
    """The inverse of `read_conversation`."""
    marked = zip(conversation.messages, conversation.loss_mask, strict=True)
    return [message | {"weight": int(has_loss)} for message, has_loss in marked]
