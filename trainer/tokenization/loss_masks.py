"""Token sequences with loss masks, for SFT and DPO.

A prompt and its target are tokenised as one text, and the mask is laid over the result. Tokenising them apart
would give other tokens where they meet. For a chat, chat/conversations.py passes the spans of the assistant's
replies to `mask_spans`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.tokenization import truncation
from trainer.tokenization.blocks import count_tokens_before
from trainer.tokenization.tokenizer import Tokenizer


class MaskedSequence(NamedTuple):
    ids: list[int]
    loss_mask: list[bool]  # True for each token that the model is trained to predict
    target: str  # the text of the tokens that have a loss
    fused: bool = False  # whether one token holds the prompt's end and the target's start
    parts: truncation.PromptParts | None = None  # of the prompt, set only if the sequence is too long

    def target_ids(self) -> list[int]:
        return list(itertools.compress(self.ids, self.loss_mask))

    def measure_longest_target(self) -> int:
        """Counts tokens. Each reply of a conversation is a separate target."""
        runs = itertools.groupby(self.loss_mask)
        return max((len(list(run)) for has_loss, run in runs if has_loss), default=0)


def mask_spans(encoding: Any, spans: Sequence[tuple[int, int]], text: str) -> MaskedSequence:
    """Puts a loss on each token that ends within one of the spans, which are ranges of characters."""
    loss_mask = [False] * len(encoding)
    for span in spans:
        start, end = (count_tokens_before(encoding, character) for character in span)
        loss_mask[start:end] = [True] * (end - start)
    return MaskedSequence(encoding.ids, loss_mask, "".join(text[start:end].strip() for start, end in spans))


def missing_start(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Returns the tokenizer's start tokens, or nothing if the ids already begin with them."""
    return [] if tokenizer.count_start_tokens(ids) else tokenizer.frame[0]


def missing_end(tokenizer: Tokenizer, text: str) -> list[int]:
    """Returns the end token, or nothing if the text ends with it. A template may add a line break to it."""
    written = text.rstrip().endswith(tokenizer.backend.id_to_token(tokenizer.end_id))
    return [] if written else [tokenizer.end_id]


def _mask_completion(tokenizer: Tokenizer, encoding: Any, prompt: str, target: str) -> MaskedSequence:
    ids = encoding.ids
    given = count_tokens_before(encoding, len(prompt))
    unknown = tokenizer.tokenizer.unk_token_id
    fused = given < len(ids) and encoding.token_to_chars(given)[0] < len(prompt)
    if fused and ids[given] == unknown:
        # WordPiece has no tokens for the word that spans the join, so tokenise the two texts apart.
        prompt_ids, target_ids = tokenizer.ids([prompt, target])
        if target_ids[:1] != [unknown]:
            loss_mask = [False] * len(prompt_ids) + [True] * len(target_ids)
            return MaskedSequence(prompt_ids + target_ids, loss_mask, target)
    return MaskedSequence(ids, [False] * given + [True] * (len(ids) - given), target, fused)


def encode_completions(
    tokenizer: Tokenizer, prompts: Sequence[str], targets: Sequence[str]
) -> list[MaskedSequence]:
    """Encodes prompts with their targets. The loss covers only the target and one end token."""
    texts = [prompt + target for prompt, target in zip(prompts, targets, strict=True)]
    encodings = tokenizer.encode_with_offsets(texts)
    sequences = []
    for encoding, prompt, target in zip(encodings, prompts, targets, strict=True):
        joined = _mask_completion(tokenizer, encoding, prompt, target)
        start = missing_start(tokenizer, joined.ids)
        if not start and joined.loss_mask[:1] != [False]:
            start = [tokenizer.end_id]  # The target's first token needs a token to be predicted from.
        end = missing_end(tokenizer, target)
        loss_mask = [False] * len(start) + joined.loss_mask + [True] * len(end)
        sequences.append(joined._replace(ids=start + joined.ids + end, loss_mask=loss_mask))
    return sequences


def truncate(tokenizer: Tokenizer, sequences: list[MaskedSequence], size: int) -> list[MaskedSequence]:
    """Shortens the prompt first, down to half of `size`, and only then cuts off the target's end.

    The sequences are several targets of one prompt, as in DPO. All keep the same prompt tokens.
    """
    longest = max(sequences, key=lambda sequence: len(sequence.ids))
    excess = len(longest.ids) - size
    if excess <= 0:
        return sequences
    prompt_length = min([*sequence.loss_mask, True].index(True) for sequence in sequences)
    prompt = longest.ids[:prompt_length]
    if any(sequence.ids[:prompt_length] != prompt for sequence in sequences):
        return [truncate(tokenizer, [sequence], size)[0] for sequence in sequences]
    parts = (longest.parts or truncation.plain_prompt_parts(tokenizer, prompt, "A row")).within(prompt_length)
    room = max(prompt_length - excess, size // 2)
    kept = truncation.choose_tokens(tokenizer, prompt, parts, room, size - 1).tolist()

    def keep(values: list[Any]) -> list[Any]:
        return [*itertools.compress(values, kept), *values[prompt_length:]][:size]

    return [one._replace(ids=keep(one.ids), loss_mask=keep(one.loss_mask), parts=None) for one in sequences]
