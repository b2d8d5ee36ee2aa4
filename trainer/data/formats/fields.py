"""Which columns of a language model's data hold the prompt, its context, the target or a conversation."""

from dataclasses import dataclass, replace

from trainer.config import Data
from trainer.data import column_names
from trainer.data.formats import chat
from trainer.data.formats.column_choice import Need, Needs, choose_columns
from trainer.data.formats.columns import Columns
from trainer.data.formats.related_columns import WEIGHTS, is_option, is_restated
from trainer.data.readers import Table
from trainer.data.readers.columns import (
    Column,
    find_best_named,
    find_column,
    find_named,
    list_columns,
    match_columns,
)
from trainer.data.split import Split
from trainer.errors import UserError

# Within each tuple, an earlier name wins.
CHATS = ("messages", "conversations", "conversation", "chat", "prompt")
INSTRUCTIONS = ("instruction", "question", "query", "problem")
REQUESTS = ("prompt", *INSTRUCTIONS)
SPEAKERS = ("user", "human")  # only beside an assistant column; otherwise these hold a person's name
_ASSISTANTS = ("assistant", "gpt", "bot")
TARGETS = (*column_names.TARGET, frozenset((*_ASSISTANTS, "reply", "solution")))
SYSTEM = ("system", "system_prompt", "system_message", "system_instruction")
CONTEXTS = ("context", "contexts", "input", "inputs", "input_text")
TEMPLATE_KWARGS = "chat_template_kwargs"  # holds any other variables of a chat template
VARIABLES = {
    "tools": "tools",
    "functions": "tools",
    "documents": "documents",
    TEMPLATE_KWARGS: TEMPLATE_KWARGS,
}
_MAYBE_CONTEXTS = ("passage", "paragraph", "document", "article", "dialogue", "schema", "text", "source_text")
_SOURCES = ("source", "src")
_LEAST_WORDS_OF_A_SOURCE = 8

# These columns are part of an example, but no prompt format has a place for them.
PREFERENCES = ("chosen", "rejected", "chosen_response", "rejected_response", "response_j", "response_k")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
HISTORIES = ("history", "chat_history")
OTHER_PROMPT_PARTS = ("choices", "options", *HISTORIES, *_MEDIA)
_MAYBE_PROMPT_PARTS = ("background", "knowledge", "evidence", "story", "table", "constraints")
_REASONING = ("reasoning", "reasoning_content", "thinking", "cot", "complex_cot", "solution")
_SEVERAL_ANSWERS = ("answers", "responses", "completions", "replies")


def _named_columns(table: Table) -> list[Column]:
    return list_columns(table) if table.has_header else []


def join_titles(columns: list[Column]) -> str:
    return " and ".join(column.title for column in columns)


def is_chat(column: Column) -> bool:
    return any(map(chat.is_conversation, column.cells[:20]))


def find_named_targets(columns: list[Column]) -> list[Column]:
    """The columns with the best target name.

    If they are all numeric they may be class ids, so columns of sentences with a lesser name are added too.
    """
    found = [column for tier in TARGETS for column in columns if column.key in tier and column.values]
    named = find_best_named(found, TARGETS)
    if all(column.numeric for column in named):
        named += [column for column in found if column.sentences]
    return named


def find_requests(columns: list[Column]) -> list[Column]:
    keys = (*REQUESTS, *SPEAKERS) if find_named(columns, _ASSISTANTS) else REQUESTS
    return [
        each for each in find_named(columns, keys) if each.values and not each.numeric and not each.nested
    ]


def _template_variables(columns: list[Column]) -> dict[str, Column]:
    """The column for each variable of a chat template. Of two that give the same one, the first wins."""
    return {VARIABLES[column.key]: column for column in reversed(find_named(columns, VARIABLES))}


def _refuse_judgements(table: Table, split: Split, data: Data) -> None:
    """Refuses preference data, since training on every reply would teach the bad ones too."""
    columns = _named_columns(table)
    if not split.labelled or data.target_column is not None:
        return
    if data.text_column is not None and not find_named(match_columns(columns, data.text_column), REQUESTS):
        return  # The user has chosen another column as the text.
    rivals = [column for column in find_named(columns, PREFERENCES) if column.values and not column.yes_or_no]
    if rivals:
        raise UserError(
            f"{table.path} has {join_titles(rivals)}, which compare replies, but this task learns one text. "
            "To learn from the comparison, use gin/tasks/preference.gin. "
            f"To learn from {rivals[0].title} alone, name it in Data.target_column, or in Data.text_column "
            "if it holds the prompt too."
        )
    verdicts = [
        column for column in find_named(columns, ["label"]) if "false" in map(str.lower, column.values)
    ]
    if verdicts and find_named(columns, ["prompt"]) and (replies := find_named(columns, ["completion"])):
        raise UserError(
            f"{table.path}: {verdicts[0].title} marks some replies as bad, but all would be learnt. "
            f"Remove those rows, and set Data.target_column to {replies[0].title}."
        )


# Records with a prompt and a target, or with one text.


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
        """Whether the text is an instruction or a question, as opposed to a fully formatted prompt."""
        return self.request.key in (*INSTRUCTIONS, *SPEAKERS)

    @property
    def needs_headings(self) -> bool:
        return self.is_bare_request and bool(self.system or self.contexts)

    def by_role(self) -> dict[str, list[Column]]:
        roles = {"system": self.system, "context": self.contexts}
        return roles | {name: [column] for name, column in self.variables.items()}


def _name_request_column(table: Table, split: Split, data: Data) -> Data:
    """Names a request as the text column, so that an `input` or `text` beside it is context."""
    columns = _named_columns(table)
    targets = match_columns(columns, data.target_column)
    requests = find_requests([column for column in columns if column not in targets])
    if not requests:
        return data
    if data.target_column is None:
        targets = find_named_targets(columns)
    if split.labelled:
        if len(targets) != 1:
            return data
        return replace(data, text_column=requests[0].index, target_column=targets[0].index)
    texts = find_named(columns, ["text"])
    if texts and not targets and is_restated(requests[0], texts):
        return data
    return replace(data, text_column=requests[0].index)


def _find_contexts(request: Column, target: Column | None, others: list[Column]) -> list[Column]:
    maybe = [column for column in find_named(others, _MAYBE_CONTEXTS) if column.phrases]
    # `source` mostly says where a record came from.
    paired = request.key == "instruction" and target is not None and target.key in ("target", "tgt")
    if request.key in INSTRUCTIONS:
        sources = find_named(others, _SOURCES)
        maybe += [column for column in sources if paired or column.mean_words >= _LEAST_WORDS_OF_A_SOURCE]
    # A column that contains the request is the whole formatted example, not a context.
    maybe = [column for column in maybe if not is_restated(request, [column])]
    return find_requests(others) + find_named(others, CONTEXTS) + maybe


def find_prompt_parts(table: Table) -> list[Column]:
    """The columns that belong to a prompt, beside its request."""
    return find_named(_named_columns(table), (*SYSTEM, *CONTEXTS, *VARIABLES, *OTHER_PROMPT_PARTS))


def _find_unusable_parts(others: list[Column]) -> list[Column]:
    """Parts of a request that have no place in its prompt."""
    found = find_named(others, (*VARIABLES, *OTHER_PROMPT_PARTS))
    found += [column for column in find_named(others, _MAYBE_PROMPT_PARTS) if column.sentences]
    return found + [column for column in others if is_option(column) and column not in found]


def _refuse_lone_request(request: Column, others: list[Column], split: Split) -> None:
    """Refuses to train on the requests alone when another column seems to hold their replies."""
    if request.key not in (*REQUESTS, "input"):
        return
    replies = [column for column in others if column.sentences or column.key in column_names.LABEL[0]]
    replies += find_named_targets([column for column in others if column not in replies])
    if replies := [column for column in replies if not is_restated(column, [request])]:
        raise UserError(
            f"{request.table.path}: only {request.title} would be learnt, "
            f"without {join_titles(replies[:10])}. "
            f"Name the target in Data.target_column, or set Data.text_column to {request.title} to learn "
            "it alone."
        )


def find_text_fields(
    table: Table, split: Split, data: Data, target: Need, as_chat: bool = False
) -> TextFields:
    """Assigns the columns of a table whose records are not conversations."""
    text_is_set = data.text_column is not None or data.pair_column is not None
    settings = data if text_is_set or target == "none" else _name_request_column(table, split, data)
    main = choose_columns(table, split, Needs(settings, target=target))
    request = Column(table, main.text)
    reply = None if main.target is None else Column(table, main.target)
    others = [column for column in _named_columns(table) if column.index not in main.used]
    system = find_named(others, SYSTEM)
    contexts = _find_contexts(request, reply, others)
    is_request = request.key in (*REQUESTS, *SPEAKERS)
    unusable = _find_unusable_parts(others) if is_request else []
    unusable += [column for column in others if is_chat(column) and column not in unusable]
    unusable = [column for column in unusable if column.key not in PREFERENCES]
    if split.labelled and is_request:
        unusable += find_named(others, WEIGHTS)
    guesses_target = split.labelled and data.target_column is None
    unusable_replies = []
    if guesses_target and is_request:
        unusable_replies = find_named(others, _REASONING if reply else _REASONING + _SEVERAL_ANSWERS)
    other_replies = []
    if guesses_target and reply:
        if reply.key in (*SYSTEM, *CONTEXTS):
            raise UserError(
                f"{table.path} has no column that looks like the target: {reply.title} sounds like part of "
                "the prompt. Set Data.target_column."
            )
        other_replies = find_named(others, sorted(frozenset(CHATS[:-1]).union(*TARGETS)))
        other_replies = [column for column in other_replies if column not in unusable_replies]
    is_running_text = target == "none" or (split.labelled and reply is None)
    if is_running_text and target != "none" and not text_is_set:
        _refuse_lone_request(request, others, split)
    if is_running_text or text_is_set:
        left_out = [column for column in system + contexts if not is_running_text or column.phrases]
        return TextFields(main, request, [], [], {}, left_out + unusable, unusable_replies, other_replies)
    variables = _template_variables(unusable) if as_chat else {}
    unusable = [column for column in unusable if column not in variables.values()]
    return TextFields(main, request, system, contexts, variables, unusable, unusable_replies, other_replies)


# Records with a conversation.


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


def _find_chat_column(table: Table, data: Data) -> Column | None:
    if data.text_column is not None:
        columns = list_columns(table)
        if not match_columns(columns, data.text_column):
            return None
        column = find_column(columns, data.text_column, "Data.text_column")
        return column if isinstance(column.cells[0], list) or is_chat(column) else None
    columns = _named_columns(table)
    for column in find_named(columns, ["messages"]):
        if _holds_records(column):
            return column
    replies = match_columns(columns, data.target_column) + find_named_targets(columns)
    others = [column for column in columns if column not in replies and column.key not in HISTORIES]
    chats = [column for column in others if is_chat(column) and column.key not in PREFERENCES]
    # A list under a usual name is taken even if its format is unknown, so that the error names it.
    usual = [each for each in find_named(others, CHATS[:-1]) if _holds_records(each)]
    chats = (usual or find_named(chats, CHATS))[:1] or chats
    if len(chats) > 1:
        raise UserError(
            f"{table.path}: {join_titles(chats)} hold conversations. Name one in Data.text_column."
        )
    if not chats:
        # The reply column may hold a whole conversation, as `chosen` often does.
        return next((column for column in replies[:1] if _has_request(column)), None)
    flat = find_named(columns, (*REQUESTS, *SYSTEM, *CONTEXTS, "text")) + replies
    flat = [column for column in flat if not column.nested and column is not chats[0] and not is_chat(column)]
    return None if flat and is_restated(chats[0], flat) else chats[0]


def _holds_records(column: Column) -> bool:
    return any(map(chat.looks_like_records, column.cells))


def _has_request(column: Column) -> bool:
    return is_chat(column) and all(map(chat.has_request, filter(None, column.cells[:20])))


def assign_chat_fields(turns: Column, split: Split, data: Data) -> ChatFields:
    """The roles of the other columns, when this one holds the turns."""
    table = turns.table
    others = [column for column in _named_columns(table) if column.index != turns.index]
    if data.target_column is None:
        replies = [column for column in find_named_targets(others) if not column.numeric]
    elif split.labelled:
        wanted = find_column(list_columns(table), data.target_column, "Data.target_column")
        replies = match_columns(others, wanted.index)
    else:
        replies = []
    if len(replies) > 1:
        raise UserError(f"{table.path}: the reply could be {join_titles(replies)}. Set Data.target_column.")
    variables = _template_variables(others)
    unusable = find_named(others, (*CONTEXTS, *OTHER_PROMPT_PARTS))
    if turns.key not in CHATS:
        unusable += find_requests(others)
    if split.labelled:
        unusable += find_named(others, WEIGHTS)
    return ChatFields(turns, next(iter(replies), None), find_named(others, SYSTEM), variables, unusable)


Fields = ChatFields | TextFields


def find_fields(table: Table, split: Split, data: Data, target: Need, as_chat: bool = False) -> Fields:
    """Assigns the columns of a table of conversations, of prompts or of texts."""
    _refuse_judgements(table, split, data)
    if turns := _find_chat_column(table, data):
        return assign_chat_fields(turns, split, data)
    return find_text_fields(table, split, data, target, as_chat)
