"""Which of a checkpoint's prompts is for queries, and which for documents."""

from dataclasses import replace

from trainer.data import column_names
from trainer.errors import UserError
from trainer.hub.sentence_transformers.modules import SentenceModules

SIDES = ("query", "document")
# An earlier name wins over a later one.
_USUAL_NAMES = {
    "query": ("query", "search_query", "retrieval_query", "web_search_query", "s2p_query", "question"),
    "document": (
        "document",
        "passage",
        "corpus",
        "search_document",
        "retrieval_document",
        "retrieval_passage",
    ),
}
_KEYWORDS = {"query": {"query", "queries"}, "document": {"document", "documents", "doc", "passage"}}


def _list_names(prompts: dict[str, str], side: str) -> tuple[list[str], list[str]]:
    """The prompts that have one of a side's usual names, best first, and all whose names mention it."""
    keys = {name: column_names.key(name) for name, prompt in prompts.items() if prompt}
    usual = [name for wanted in _USUAL_NAMES[side] for name in keys if keys[name] == wanted]
    mentioning = [name for name in keys if _KEYWORDS[side].intersection(keys[name].split("_"))]
    return usual, mentioning


def _list_choices(prompts: dict[str, str], side: str) -> list[str]:
    """The names of the prompts that a side could have. sentence-transformers saves an empty one for each."""
    usual, mentioning = _list_names(prompts, side)
    return usual[:1] or mentioning


def choose_prompt(prompts: dict[str, str], side: str) -> str:
    choices = _list_choices(prompts, side)
    if len({prompts[name] for name in choices}) > 1:
        raise UserError(
            f"The checkpoint has several prompts for a {side}: {', '.join(choices)}. "
            f'Set Embedding.{side}_prompt to the text of one, or to "" for none.'
        )
    return prompts[choices[0]] if choices else ""


def resolve_prompts(
    modules: SentenceModules, prefix: str, wanted: tuple[str | None, str | None]
) -> SentenceModules:
    """Files each side's prompt under the name that sentence-transformers reads.

    `prefix` is Data.prefix, and `wanted` has the user's prompts for a query and for a document.
    """
    if prefix:
        modules = replace(modules, prompts=dict.fromkeys(SIDES, prefix), default_prompt="query")
    prompts = dict(modules.prompts)
    knows_sides = any(side in prompts or _list_choices(prompts, side) for side in SIDES)
    if modules.default_prompt in prompts and not knows_sides:
        prompts |= dict.fromkeys(SIDES, prompts[modules.default_prompt])
    for side, prompt in zip(SIDES, wanted, strict=True):
        usual, mentioning = _list_names(prompts, side)
        if prompt == "":
            # Any that remained would be chosen when the export is loaded.
            prompts |= dict.fromkeys([side, *usual, *mentioning], "")
        elif prompt:
            prompts |= dict.fromkeys([side, *usual[:1]], prompt)
        elif len(choices := _list_choices(prompts, side)) == 1:
            prompts[side] = prompts[choices[0]]
    return replace(modules, prompts=prompts)
