"""Which of a record's fields belong to the example of a language model, going by their names and cells."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer.config import Data
from trainer.data.readers import Table, find_column, names
from trainer.data.readers.cells import as_text
from trainer.data.readers.columns import matches
from trainer.errors import UserError
from trainer.tasks import turns
from trainer.tasks.columns import Columns, Needs, choose_columns, partners
from trainer.tasks.columns.chosen import Need
from trainer.tasks.columns.contents import Column
from trainer.tasks.split import Split

# Where several are present, the order counts.
_CHATS = ("messages", "conversations", "conversation", "chat", "prompt")
_INSTRUCTIONS = ("instruction", "question", "query", "problem")
_REQUESTS = ("prompt", *_INSTRUCTIONS)
_SPEAKERS = ("user", "human")  # a request only beside an assistant: otherwise it is somebody's name
_ASSISTANTS = ("assistant", "gpt", "bot")
_TARGETS = (*names.TARGET, frozenset((*_ASSISTANTS, "reply", "solution")))
_SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
_CONTEXTS = ("context", "contexts", "input", "inputs", "input_text")
_MAYBE_CONTEXTS = ("passage", "paragraph", "document", "article", "dialogue", "schema", "text", "source_text")
_SOURCES = ("source", "src")
TEMPLATE_KWARGS = "chat_template_kwargs"  # holds any other variables of a chat template
_VARIABLES = {
    "tools": "tools",
    "functions": "tools",
    "documents": "documents",
    TEMPLATE_KWARGS: TEMPLATE_KWARGS,
}
# These belong to the example, but no form here has a place for them.
_PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response", "response_j", "response_k")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_HISTORIES = ("history", "chat_history")
_MORE_ASKED = ("choices", "options", *_HISTORIES, *_MEDIA)
_MAYBE_ASKED = ("background", "knowledge", "evidence", "story", "table", "constraints")
_MORE_ANSWERED = ("reasoning", "reasoning_content", "thinking", "cot", "complex_cot", "solution")
_SEVERAL_ANSWERS = ("answers", "responses", "completions", "replies")
_WEIGHTS = ("weight", "sample_weight", "loss_weight")  # of a whole row
_LEAST_WORDS_OF_A_SOURCE = 8


def texts_in(cell: Any) -> Iterator[str]:
    """The words of a cell. Of a turn, only what is said."""
    cell = turns.parsed(cell)
    if isinstance(cell, dict):
        cell = [cell[key] for key in turns.CONTENT_KEYS if key in cell] or list(cell.values())
    if isinstance(cell, list | tuple):
        yield from (text for item in cell for text in texts_in(item))
    elif (text := as_text(cell)).strip() not in ("", "[]"):
        yield text


def holds(whole: str, cell: Any) -> bool:
    """Whether the text already has all that the cell says, apart from spacing."""
    absent = [text for text in texts_in(cell) if text not in whole]
    if not absent:
        return True
    squeezed = "".join(whole.split())
    return all("".join(text.split()) in squeezed for text in absent)


def is_lost(column: Column, cell: Any, example: str) -> bool:
    """Whether the example would be another one if this cell were used."""
    if column.key in _WEIGHTS:
        return as_text(cell).strip() not in ("", "1", "1.0")
    return not holds(example, cell)


def _columns(table: Table) -> list[Column]:
    return [Column(table, index) for index in range(len(table.columns))] if table.has_header else []


def _named(columns: list[Column], keys: Iterable[str]) -> list[Column]:
    return [column for key in keys for column in columns if column.key == key]


def _cells(column: Column) -> list[Any]:
    return [row.values[column.index] for row in column.table.sample()]


def _restated(column: Column, others: list[Column]) -> bool:
    """Whether the other columns say all that this one does, in every sampled row."""
    for row in column.table.sample():
        whole = "\n".join(as_text(row.values[other.index]) for other in others)
        if not holds(whole, row.values[column.index]):
            return False
    return True


def _titles(columns: list[Column]) -> str:
    return " and ".join(column.title for column in columns)


def _is_chat(column: Column) -> bool:
    return any(map(turns.is_conversation, _cells(column)[:20]))


def _given_target(columns: list[Column], data: Data) -> list[Column]:
    if data.target_column is None or not columns:
        return []
    return [columns[index] for index in matches(columns[0].table, data.target_column)]


def _named_targets(columns: list[Column]) -> list[Column]:
    """Those with the best name. A number under it, beside sentences, may be a class: both are given."""
    found = [column for tier in _TARGETS for column in columns if column.key in tier and column.values]
    best = next((tier for tier in _TARGETS if any(column.key in tier for column in found)), frozenset())
    named = [column for column in found if column.key in best]
    if all(column.numeric for column in named):
        named += [column for column in found if column.sentences]
    return named


def refuse_judgements(table: Table, split: Split, data: Data) -> None:
    """Records that say how good a reply is. Learning each as it stands would teach the bad ones too."""
    columns = _columns(table)
    if not split.labelled or data.target_column is not None:
        return
    text_is_chosen = data.text_column is not None and not any(
        column.index in matches(table, data.text_column) for column in _named(columns, _REQUESTS)
    )
    if text_is_chosen:
        return
    if rivals := [
        column for column in _named(columns, _PREFERENCES) if column.values and not column.yes_or_no
    ]:
        raise UserError(
            f"{table.path} has {_titles(rivals)}, which compare replies, but this task learns one text. "
            "To learn from the comparison, use gin/tasks/preference.gin. "
            f"To learn from {rivals[0].title} alone, name it in Data.target_column, or in Data.text_column "
            "if it holds the prompt too."
        )
    verdicts = [column for column in _named(columns, ["label"]) if "false" in map(str.lower, column.values)]
    if verdicts and _named(columns, ["prompt"]) and (replies := _named(columns, ["completion"])):
        raise UserError(
            f"{table.path}: {verdicts[0].title} marks some replies as bad, but all would be learnt. "
            f"Remove those rows, and set Data.target_column to {replies[0].title}."
        )


# Conversations.


@dataclass(frozen=True)
class ChatFields:
    turns: Column
    reply: Column | None
    system: list[Column]
    variables: dict[str, Column]
    unusable: list[Column]  # these belong to the example, unless the rest already holds them

    def by_role(self) -> dict[str, list[Column]]:
        roles = {"chat messages": [self.turns], "reply": [self.reply] if self.reply else []}
        return roles | {"system": self.system} | {name: [column] for name, column in self.variables.items()}


def _chat_column(table: Table, data: Data) -> Column | None:
    columns = _columns(table)
    if data.text_column is not None:
        if not matches(table, data.text_column):
            return None
        column = Column(table, find_column(table, data.text_column, "Data.text_column"))
        return column if isinstance(_cells(column)[0], list) or _is_chat(column) else None
    for column in _named(columns, ["messages"]):
        if any(map(turns.looks_like_records, _cells(column))):
            return column
    replies = _given_target(columns, data) + _named_targets(columns)
    others = [column for column in columns if column not in replies and column.key not in _HISTORIES]
    chats = [column for column in others if _is_chat(column) and column.key not in _PREFERENCES]
    # Under its usual name, a list in some other form is an error: the text is certainly no other column.
    usual = [each for each in _named(others, _CHATS[:-1]) if any(map(turns.looks_like_records, _cells(each)))]
    chats = (usual or _named(chats, _CHATS))[:1] or chats
    if len(chats) > 1:
        raise UserError(f"{table.path}: {_titles(chats)} hold conversations. Name one in Data.text_column.")
    if not chats:
        # A whole conversation may stand as the reply, as `chosen` often does.
        return next((column for column in replies[:1] if _has_request(column)), None)
    flat = _named(columns, (*_REQUESTS, *_SYSTEM, *_CONTEXTS, "text")) + replies
    flat = [
        column for column in flat if not column.nested and column is not chats[0] and not _is_chat(column)
    ]
    return None if flat and _restated(chats[0], flat) else chats[0]


def _has_request(column: Column) -> bool:
    return _is_chat(column) and all(map(turns.has_request, filter(None, _cells(column)[:20])))


def of_chats(table: Table, split: Split, data: Data) -> ChatFields | None:
    """None if the records are not conversations."""
    chat = _chat_column(table, data)
    return None if chat is None else around_chat(chat, split, data)


def around_chat(chat: Column, split: Split, data: Data) -> ChatFields:
    """The roles of the other columns, when this one holds the turns."""
    table = chat.table
    others = [column for column in _columns(table) if column.index != chat.index]
    if data.target_column is None:
        replies = [column for column in _named_targets(others) if not column.numeric]
    elif split.labelled:
        wanted = find_column(table, data.target_column, "Data.target_column")
        replies = [column for column in others if column.index == wanted]
    else:
        replies = []
    if len(replies) > 1:
        raise UserError(f"{table.path}: the reply could be {_titles(replies)}. Set Data.target_column.")
    variables = {_VARIABLES[column.key]: column for column in reversed(_named(others, _VARIABLES))}
    unusable = _named(others, (*_CONTEXTS, *_MORE_ASKED))
    if chat.key not in _CHATS:
        unusable += _requests(others)
    if split.labelled:
        unusable += _named(others, _WEIGHTS)
    return ChatFields(chat, next(iter(replies), None), _named(others, _SYSTEM), variables, unusable)


# Prompts and targets, or one text.


@dataclass(frozen=True)
class TextFields:
    main: Columns
    request: Column  # the main text
    system: list[Column]
    contexts: list[Column]
    variables: dict[str, Column]
    unusable: list[Column]  # these belong to the example, unless the rest already holds them
    unusable_replies: list[Column]
    other_replies: list[Column]  # where the target is empty, the row's reply may be in one of these

    @property
    def is_bare_request(self) -> bool:
        """An instruction or a question, unlike a prompt, which ends as its writer wants it to."""
        return self.request.key in (*_INSTRUCTIONS, *_SPEAKERS)

    @property
    def needs_headings(self) -> bool:
        return self.is_bare_request and bool(self.system or self.contexts)

    def by_role(self) -> dict[str, list[Column]]:
        roles = {"system": self.system, "context": self.contexts}
        return roles | {name: [column] for name, column in self.variables.items()}


def _requests(columns: list[Column]) -> list[Column]:
    keys = (*_REQUESTS, *_SPEAKERS) if _named(columns, _ASSISTANTS) else _REQUESTS
    return [each for each in _named(columns, keys) if each.values and not each.numeric and not each.nested]


def _with_request_named(table: Table, split: Split, data: Data) -> Data:
    """Beside a request, `input` or `text` is its context, not a rival for the one column of text."""
    columns = _columns(table)
    targets = _given_target(columns, data)
    requests = _requests([column for column in columns if column not in targets])
    if not requests:
        return data
    if data.target_column is None:
        targets = _named_targets(columns)
    if split.labelled:
        if len(targets) != 1:
            return data
        return dataclasses.replace(data, text_column=requests[0].index, target_column=targets[0].index)
    texts = _named(columns, ["text"])
    if texts and not targets and _restated(requests[0], texts):
        return data
    return dataclasses.replace(data, text_column=requests[0].index)


def _contexts(request: Column, target: Column | None, others: list[Column]) -> list[Column]:
    maybe = [column for column in _named(others, _MAYBE_CONTEXTS) if column.phrases]
    # `source` mostly says where a record came from.
    paired = request.key == "instruction" and target is not None and target.key in ("target", "tgt")
    if request.key in _INSTRUCTIONS:
        sources = _named(others, _SOURCES)
        maybe += [column for column in sources if paired or column.mean_words >= _LEAST_WORDS_OF_A_SOURCE]
    # A column that has the request in it is the whole example, written out.
    maybe = [column for column in maybe if not _restated(request, [column])]
    return _requests(others) + _named(others, _CONTEXTS) + maybe


def prompt_parts(table: Table) -> list[Column]:
    """The columns that belong to a prompt, beside its request."""
    return _named(_columns(table), (*_SYSTEM, *_CONTEXTS, *_VARIABLES, *_MORE_ASKED))


def _more_asked(others: list[Column]) -> list[Column]:
    """Parts of a request that have no place in its prompt."""
    found = _named(others, (*_VARIABLES, *_MORE_ASKED))
    found += [column for column in _named(others, _MAYBE_ASKED) if column.sentences]
    return found + [column for column in others if partners.is_option(column) and column not in found]


def _refuse_lone_request(request: Column, others: list[Column], split: Split) -> None:
    """Without a target the requests would be learnt, where their replies are surely meant."""
    if request.key not in (*_REQUESTS, "input"):
        return
    replies = [column for column in others if column.sentences or column.key in names.LABEL[0]]
    replies += _named_targets([column for column in others if column not in replies])
    if replies := [column for column in replies if not _restated(column, [request])]:
        raise UserError(
            f"{request.table.path}: only {request.title} would be learnt, without {_titles(replies[:10])}. "
            f"Name the target in Data.target_column, or set Data.text_column to {request.title} to learn "
            "it alone."
        )


def of_texts(table: Table, split: Split, data: Data, target: Need, as_chat: bool = False) -> TextFields:
    text_is_set = data.text_column is not None or data.pair_column is not None
    gathers = not text_is_set
    settings = _with_request_named(table, split, data) if gathers and target != "none" else data
    main = choose_columns(table, split, Needs(settings, target=target))
    request = Column(table, main.text)
    reply = None if main.target is None else Column(table, main.target)
    others = [column for column in _columns(table) if column.index not in main.used]
    system = _named(others, _SYSTEM)
    contexts = _contexts(request, reply, others)
    is_request = request.key in (*_REQUESTS, *_SPEAKERS)
    unusable = _more_asked(others) if is_request else []
    unusable += [column for column in others if _is_chat(column) and column not in unusable]
    unusable = [column for column in unusable if column.key not in _PREFERENCES]
    if split.labelled and is_request:
        unusable += _named(others, _WEIGHTS)
    unusable_replies = []
    other_replies = []
    if reply and split.labelled and data.target_column is None:
        other_replies = _named(others, sorted(frozenset(_CHATS[:-1]).union(*_TARGETS)))
    if split.labelled and is_request and data.target_column is None:
        unusable_replies = _named(others, (*_MORE_ANSWERED, *(_SEVERAL_ANSWERS if not reply else ())))
        other_replies = [column for column in other_replies if column not in unusable_replies]
    if reply and split.labelled and data.target_column is None and reply.key in (*_SYSTEM, *_CONTEXTS):
        raise UserError(
            f"{table.path} has no column that looks like the target: {reply.title} sounds like part of the "
            "prompt. Set Data.target_column."
        )
    is_running_text = target == "none" or (split.labelled and reply is None)
    if is_running_text and target != "none" and not text_is_set:
        _refuse_lone_request(request, others, split)
    if is_running_text or not gathers:
        left_out = [column for column in system + contexts if not is_running_text or column.phrases]
        return TextFields(main, request, [], [], {}, left_out + unusable, unusable_replies, other_replies)
    variables = {}
    if as_chat:
        variables = {_VARIABLES[column.key]: column for column in reversed(_named(unusable, _VARIABLES))}
    unusable = [column for column in unusable if column not in variables.values()]
    return TextFields(main, request, system, contexts, variables, unusable, unusable_replies, other_replies)
