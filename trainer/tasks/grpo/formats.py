"""Chooses the columns that make up a prompt. All others are for the rewards."""

from dataclasses import replace

from trainer.data import readers
from trainer.data.formats import fields
from trainer.data.readers.columns import Column, find_first_named, list_columns
from trainer.data.split import Split
from trainer.tasks.causal_lm.formats import PromptFormat
from trainer.tasks.grpo.settings import GRPOSettings


def _keep_prompt_parts(found: fields.Fields, answer_column: str) -> fields.Fields:
    """Nothing is a target, and the answers never enter a prompt, whatever their column is called."""

    def without_answers(columns: list[Column]) -> list[Column]:
        return [column for column in columns if column.name != answer_column]

    system = without_answers(found.system)
    unusable = without_answers(found.unusable)
    if isinstance(found, fields.ChatFields):
        return replace(found, reply=None, system=system, unusable=unusable)
    main = replace(found.main, target=None)
    contexts = without_answers(found.contexts)
    return replace(found, main=main, system=system, contexts=contexts, unusable=unusable)


def _keep_prompt_alone(found: fields.Fields) -> fields.Fields:
    found = replace(found, system=[], unusable=[])
    return found if isinstance(found, fields.ChatFields) else replace(found, contexts=[])


class RolloutFormat(PromptFormat):
    def find_fields(self, table: readers.Table, split: Split, as_chat: bool) -> fields.Fields:
        """As in TRL, a column named `prompt` is the whole prompt. Other files are read as for SFT."""
        data = self.data
        prompt = find_first_named(list_columns(table), ["prompt"]) if table.has_header else None
        if prompt and data.text_column is None:
            data = replace(data, text_column=prompt.index)
        found = fields.find_fields(table, split, data, "optional", as_chat)
        found = _keep_prompt_parts(found, self.task.config.get(GRPOSettings).answer_column)
        return found if data.text_column is None else _keep_prompt_alone(found)

    def choose_fields(self, table: readers.Table, split: Split) -> fields.Fields:
        return self.find_fields(table, split, self.asks_as_chat)
