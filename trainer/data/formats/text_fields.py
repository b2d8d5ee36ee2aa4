"""Which of a record's fields hold a prompt and its target, or one text."""

import dataclasses
from dataclasses import dataclass

from trainer.config import Data
from trainer.data import column_names
from trainer.data.formats.columns import Columns, Needs, choose_columns, partners
from trainer.data.formats.columns.chosen import Need
from trainer.data.formats.columns.contents import Column
from trainer.data.formats.fields import (
    CHATS,
    CONTEXTS,
    INSTRUCTIONS,
    MORE_ASKED,
    PREFERENCES,
    REQUESTS,
    SPEAKERS,
    SYSTEM,
    TARGETS,
    VARIABLES,
    WEIGHTS,
    find_given_target,
    find_named,
    find_named_targets,
    find_requests,
    is_chat,
    is_restated,
    join_titles,
    list_columns,
)
from trainer.data.readers import Table
from trainer.data.split import Split
from trainer.errors import UserError

_MAYBE_CONTEXTS = ("passage", "paragraph", "document", "article", "dialogue", "schema", "text", "source_text")
_SOURCES = ("source", "src")
_LEAST_WORDS_OF_A_SOURCE = 8
# These belong to the example, but no form here has a place for them.
_MAYBE_ASKED = ("background", "knowledge", "evidence", "story", "table", "constraints")
_MORE_ANSWERED = ("reasoning", "reasoning_content", "thinking", "cot", "complex_cot", "solution")
_SEVERAL_ANSWERS = ("answers", "responses", "completions", "replies")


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
        return self.request.key in (*INSTRUCTIONS, *SPEAKERS)

    @property
    def needs_headings(self) -> bool:
        return self.is_bare_request and bool(self.system or self.contexts)

    def by_role(self) -> dict[str, list[Column]]:
        roles = {"system": self.system, "context": self.contexts}
        return roles | {name: [column] for name, column in self.variables.items()}


def _with_request_named(table: Table, split: Split, data: Data) -> Data:
    """Beside a request, `input` or `text` is its context, not a rival for the one column of text."""
    columns = list_columns(table)
    targets = find_given_target(columns, data)
    requests = find_requests([column for column in columns if column not in targets])
    if not requests:
        return data
    if data.target_column is None:
        targets = find_named_targets(columns)
    if split.labelled:
        if len(targets) != 1:
            return data
        return dataclasses.replace(data, text_column=requests[0].index, target_column=targets[0].index)
    texts = find_named(columns, ["text"])
    if texts and not targets and is_restated(requests[0], texts):
        return data
    return dataclasses.replace(data, text_column=requests[0].index)


def _contexts(request: Column, target: Column | None, others: list[Column]) -> list[Column]:
    maybe = [column for column in find_named(others, _MAYBE_CONTEXTS) if column.phrases]
    # `source` mostly says where a record came from.
    paired = request.key == "instruction" and target is not None and target.key in ("target", "tgt")
    if request.key in INSTRUCTIONS:
        sources = find_named(others, _SOURCES)
        maybe += [column for column in sources if paired or column.mean_words >= _LEAST_WORDS_OF_A_SOURCE]
    # A column that has the request in it is the whole example, written out.
    maybe = [column for column in maybe if not is_restated(request, [column])]
    return find_requests(others) + find_named(others, CONTEXTS) + maybe


def prompt_parts(table: Table) -> list[Column]:
    """The columns that belong to a prompt, beside its request."""
    return find_named(list_columns(table), (*SYSTEM, *CONTEXTS, *VARIABLES, *MORE_ASKED))


def _more_asked(others: list[Column]) -> list[Column]:
    """Parts of a request that have no place in its prompt."""
    found = find_named(others, (*VARIABLES, *MORE_ASKED))
    found += [column for column in find_named(others, _MAYBE_ASKED) if column.sentences]
    return found + [column for column in others if partners.is_option(column) and column not in found]


def _refuse_lone_request(request: Column, others: list[Column], split: Split) -> None:
    """Without a target the requests would be learnt, where their replies are surely meant."""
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


def of_texts(table: Table, split: Split, data: Data, target: Need, as_chat: bool = False) -> TextFields:
    text_is_set = data.text_column is not None or data.pair_column is not None
    gathers = not text_is_set
    settings = _with_request_named(table, split, data) if gathers and target != "none" else data
    main = choose_columns(table, split, Needs(settings, target=target))
    request = Column(table, main.text)
    reply = None if main.target is None else Column(table, main.target)
    others = [column for column in list_columns(table) if column.index not in main.used]
    system = find_named(others, SYSTEM)
    contexts = _contexts(request, reply, others)
    is_request = request.key in (*REQUESTS, *SPEAKERS)
    unusable = _more_asked(others) if is_request else []
    unusable += [column for column in others if is_chat(column) and column not in unusable]
    unusable = [column for column in unusable if column.key not in PREFERENCES]
    if split.labelled and is_request:
        unusable += find_named(others, WEIGHTS)
    unusable_replies = []
    other_replies = []
    if reply and split.labelled and data.target_column is None:
        other_replies = find_named(others, sorted(frozenset(CHATS[:-1]).union(*TARGETS)))
    if split.labelled and is_request and data.target_column is None:
        unusable_replies = find_named(others, (*_MORE_ANSWERED, *(_SEVERAL_ANSWERS if not reply else ())))
        other_replies = [column for column in other_replies if column not in unusable_replies]
    if reply and split.labelled and data.target_column is None and reply.key in (*SYSTEM, *CONTEXTS):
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
        variables = {VARIABLES[column.key]: column for column in reversed(find_named(unusable, VARIABLES))}
    unusable = [column for column in unusable if column not in variables.values()]
    return TextFields(main, request, system, contexts, variables, unusable, unusable_replies, other_replies)
