"""Tokenises rows for supervised fine-tuning (SFT), and prompts for generation in the same way.

SFT has a loss only on a target after its prompt, or on an assistant's replies. `encode_with_loss_masks` gets
those loss masks from tokenization/loss_masks.py and tokenization/chat/conversations.py.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from trainer.data.examples import Examples
from trainer.data.formats import rows
from trainer.data.formats.chat import Conversation
from trainer.data.formats.texts import ComposedText
from trainer.data.split import Split
from trainer.tokenization import coverage, loss_masks, truncation
from trainer.tokenization.chat.conversations import ChatTemplate
from trainer.tokenization.loss_masks import MaskedSequence
from trainer.tokenization.tokenizer import Tokenizer

NOTHING_TO_LEARN = "with nothing to learn"
SPACE_IN_TARGET = "whose prompt's last space is learnt with the target"
_FUSED = "with a token that spans prompt and target"


@dataclass(frozen=True)
class SFTEncoder:
    tokenizer: Tokenizer
    template: ChatTemplate

    def _locate_parts(self, row: rows.TextRow, ids: list[int]) -> truncation.PromptParts:
        if isinstance(row.target, Conversation):
            conversation = truncation.mark_conversation(row.target)
            marked = self.template.prompt_text(conversation, row.where, Split("predict", ""))
        elif isinstance(row.text, ComposedText):
            marked = row.text.marked
        else:
            return truncation.plain_prompt_parts(self.tokenizer, ids, row.where)
        return truncation.locate_parts(self.tokenizer, marked, ids, row.where)

    def encode_prompts(self, records: list[rows.TextRow], split: Split) -> list[list[int]]:
        """Does not truncate. The rows may mix conversations and plain prompts."""
        tokenizer = self.tokenizer
        texts = tokenizer.ids([rows.join_pair(record.text) for record in records])
        # Without a start token, an empty prompt would leave nothing to continue from.
        prompts = [loss_masks.missing_start(tokenizer, ids) + ids or [tokenizer.end_id] for ids in texts]
        for index, record in enumerate(records):
            if isinstance(record.target, Conversation):
                text = self.template.prompt_text(record.target, record.where, split)
                (prompts[index],) = tokenizer.ids([text])
        return prompts

    def choose_tokens(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> np.ndarray:
        return truncation.choose_tokens(self.tokenizer, ids, self._locate_parts(row, ids), room, limit)

    def cut_prompt(self, row: rows.TextRow, ids: list[int], room: int, limit: int) -> list[int]:
        """A prompt within the limit stays whole. Any other is cut to `room`."""
        if len(ids) <= limit:
            return ids
        return list(itertools.compress(ids, self.choose_tokens(row, ids, room, limit)))

    def encode_with_loss_masks(self, records: list[rows.TextRow], split: Split) -> list[MaskedSequence]:
        """Does not truncate, but gives each sequence that is too long the `parts` that truncation needs."""
        if isinstance(records[0].target, Conversation):
            sequences = [self.template.encode_with_loss_mask(row.target, row.where, split) for row in records]
        else:
            prompts = [rows.join_pair(row.text) for row in records]
            targets = [row.target for row in records]
            sequences = loss_masks.encode_completions(self.tokenizer, prompts, targets)
        longest = max(sequence.measure_longest_target() for sequence in sequences)
        split.longest_target = max(split.longest_target, min(longest, self.tokenizer.max_length))
        for row, sequence in zip(records, sequences, strict=True):
            if isinstance(row.target, str):
                split.remarks[coverage.EMPTY] += not row.target.strip()
                split.remarks[SPACE_IN_TARGET] += sequence.fused and rows.join_pair(row.text).endswith(" ")
        return list(map(self._add_prompt_parts, records, sequences))

    def _add_prompt_parts(self, row: rows.TextRow, sequence: MaskedSequence) -> MaskedSequence:
        if len(sequence.ids) <= self.tokenizer.max_length or not any(sequence.loss_mask):
            return sequence
        if isinstance(row.target, Conversation):
            # Keep the reply here, because rendering a prompt removes the final reply.
            reply = row.target.loss_mask.index(True, 1)
            row = row._replace(target=row.target.first(reply + 1))
        return sequence._replace(parts=self._locate_parts(row, sequence.ids))

    def check_coverage(self, records: list[rows.TextRow], whole: list[MaskedSequence], split: Split) -> None:
        pairs = zip(records, whole, strict=True)
        targets = [(sequence.target, sequence.target_ids(), row.where) for row, sequence in pairs]
        coverage.count_in_targets(self.tokenizer, targets, split)

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        whole = self.encode_with_loss_masks(records, split)
        self.check_coverage(records, whole, split)
        size = self.tokenizer.max_length
        split.remarks[rows.CUT] += sum(len(sequence.ids) > size for sequence in whole)
        split.remarks[NOTHING_TO_LEARN] += sum(not any(sequence.loss_mask) for sequence in whole)
        split.remarks[_FUSED] += sum(sequence.fused for sequence in whole)
        if split.remarks[_FUSED] > split.remarks[SPACE_IN_TARGET]:
            split.notice(
                f"In some rows of {split.path}, one token holds the prompt's end and the target's start. "
                "Such a prompt ends in another token when it stands alone. End prompts with a line break, "
                "or start targets with their space."
            )
        cut = [loss_masks.truncate(self.tokenizer, [sequence], size)[0] for sequence in whole]
        ids = [sequence.ids for sequence in cut]
        return Examples.of({"tokens/ids": ids, "tokens/learnt": [sequence.loss_mask for sequence in cut]})
