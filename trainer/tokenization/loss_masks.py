"""A decoder's examples. Each text is tokenised whole, and then the part to learn is marked."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainer.tokenization import truncation
from trainer.tokenization.blocks import tokens_before
from trainer.tokenization.prompt_parts import PromptParts
from trainer.tokenization.tokenizer import Encoder


class Passage(NamedTuple):
    ids: list[int]
    learnt: list[bool]
    target: str  # the text of what is learnt
    fused: bool = False  # whether one token holds the prompt's end and the target's start
    parts: PromptParts | None = None  # of the prompt, where it may have to be cut

    def learnt_ids(self) -> list[int]:
        return [each for each, is_learnt in zip(self.ids, self.learnt, strict=True) if is_learnt]

    def measure_longest_target(self) -> int:
        """In tokens. Each reply of a conversation is a target of its own."""
        runs = itertools.groupby(self.learnt)
        return max((len(list(run)) for is_learnt, run in runs if is_learnt), default=0)


def of_spans(encoding: Any, spans: Sequence[tuple[int, int]], text: str) -> Passage:
    """Marks the tokens that end within the spans, which count characters."""
    learnt = [False] * len(encoding)
    for span in spans:
        start, end = (tokens_before(encoding, character) for character in span)
        learnt[start:end] = [True] * (end - start)
    return Passage(encoding.ids, learnt, "".join(text[start:end].strip() for start, end in spans))


def missing_start(encoder: Encoder, ids: list[int]) -> list[int]:
    """The tokenizer's start tokens, unless the text was written with them."""
    start = encoder.frame[0]
    return [] if ids[: len(start)] == start else start


def missing_end(encoder: Encoder, text: str) -> list[int]:
    """The end token, unless the text was written with it. Chat templates put a line break after it."""
    written = text.rstrip().endswith(encoder.backend.id_to_token(encoder.end_id))
    return [] if written else [encoder.end_id]


def of_prompts(encoder: Encoder, prompts: Sequence[str]) -> list[list[int]]:
    # Without a start token, an empty prompt would leave nothing to continue from.
    return [missing_start(encoder, ids) + ids or [encoder.end_id] for ids in encoder.ids(prompts)]


def _joined(encoder: Encoder, encoding: Any, prompt: str, target: str) -> Passage:
    ids = encoding.ids
    given = tokens_before(encoding, len(prompt))
    unknown = encoder.tokenizer.unk_token_id
    fused = given < len(ids) and encoding.token_to_chars(given)[0] < len(prompt)
    if fused and ids[given] == unknown:
        # WordPiece cannot spell the word that the join makes, and both of its halves would be lost.
        prompt_ids, target_ids = encoder.ids([prompt, target])
        if target_ids[:1] != [unknown]:
            learnt = [False] * len(prompt_ids) + [True] * len(target_ids)
            return Passage(prompt_ids + target_ids, learnt, target)
    return Passage(ids, [False] * given + [True] * (len(ids) - given), target, fused)


def of_targets(encoder: Encoder, prompts: Sequence[str], targets: Sequence[str]) -> list[Passage]:
    """Each prompt with its target and one end token, which are learnt."""
    encodings = encoder.located([prompt + target for prompt, target in zip(prompts, targets, strict=True)])
    passages = []
    for encoding, prompt, target in zip(encodings, prompts, targets, strict=True):
        joined = _joined(encoder, encoding, prompt, target)
        start = missing_start(encoder, joined.ids)
        if not start and joined.learnt[:1] != [False]:
            start = [encoder.end_id]  # nothing would come before the target, to predict it from
        end = missing_end(encoder, target)
        learnt = [False] * len(start) + joined.learnt + [True] * len(end)
        passages.append(joined._replace(ids=start + joined.ids + end, learnt=learnt))
    return passages


def as_one_request(encoder: Encoder, ids: list[int], where: str) -> PromptParts:
    """A plain prompt has no frame but its start tokens."""
    start = 0 if missing_start(encoder, ids) else len(encoder.frame[0])
    return PromptParts([(start, len(ids))], [], [], where)


def cut(encoder: Encoder, passage: Passage, size: int) -> Passage:
    """A long prompt is cut, down to half the length, before the target loses its end."""
    return cut_alike(encoder, [passage], size)[0]


def cut_alike(encoder: Encoder, passages: list[Passage], size: int) -> list[Passage]:
    """As `cut`, for several targets after one prompt, of which all keep the same part."""
    longest = max(passages, key=lambda passage: len(passage.ids))
    excess = len(longest.ids) - size
    if excess <= 0:
        return passages
    prompt_length = min([*passage.learnt, True].index(True) for passage in passages)
    prompt = longest.ids[:prompt_length]
    if any(passage.ids[:prompt_length] != prompt for passage in passages):
        return [cut(encoder, passage, size) for passage in passages]
    parts = (longest.parts or as_one_request(encoder, prompt, "A row")).within(prompt_length)
    room = max(prompt_length - excess, size // 2)
    kept = truncation.choose_tokens(encoder, prompt, parts, room, size - 1).tolist()

    def keep(values: list[Any]) -> list[Any]:
        return [*itertools.compress(values, kept), *values[prompt_length:]][:size]

    return [each._replace(ids=keep(each.ids), learnt=keep(each.learnt), parts=None) for each in passages]
