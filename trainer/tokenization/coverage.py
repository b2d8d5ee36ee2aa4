"""Targets that the tokenizer cannot write. A model that learns them can never give them back."""

from collections.abc import Sequence
from typing import NamedTuple

from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.tokenization.tokenizer import Encoder

EMPTY = "with an empty target"
UNKNOWN = "with unknown tokens in the target"
ALTERED = "with target characters that the tokenizer drops or changes"
UNKNOWN_IN_BLOCKS = "unknown tokens, for text that the tokenizer cannot write"
_MOST_SHOWN = 8


class Target(NamedTuple):
    text: str
    ids: list[int]
    where: str


def _unknown_pieces(encoder: Encoder, text: str) -> list[str]:
    (encoding,) = encoder.located([text])
    tokens = zip(encoding.ids, encoding.offsets, strict=True)
    return [text[start:end] for token, (start, end) in tokens if token == encoder.tokenizer.unk_token_id]


def _unknown_id(encoder: Encoder) -> int | None:
    """GPT-2 can write anything, and its unknown token is only another name for its end token."""
    tokenizer = encoder.tokenizer
    return None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id


def _altered_characters(encoder: Encoder, targets: Sequence[Target]) -> set[str]:
    """Those that come back as nothing or as others, case apart. Of the spaces only line breaks count."""
    present = set().union(*(target.text for target in targets))
    letters = sorted(character for character in present if not character.isspace())
    unknown = _unknown_id(encoder)
    altered = set()
    for letter, ids in zip(letters, encoder.ids(letters), strict=True):
        written = encoder.backend.decode(ids, skip_special_tokens=False).strip()
        if unknown not in ids and written.casefold() != letter.casefold():
            altered.add(letter)
    (two_lines,) = encoder.ids(["a\nb"])
    if "\n" not in encoder.backend.decode(two_lines):
        altered.add("\n")
    return altered


def _notice(split: Split, target: Target, pieces: Sequence[str], fate: str) -> None:
    shown = ", ".join(repr(piece[:20]) for piece in list(dict.fromkeys(pieces))[:_MOST_SHOWN])
    split.notice(
        f"{target.where}: the tokenizer cannot write {shown} in the target, {fate}. The summary counts such "
        "rows. Replace these characters, or choose a model whose vocabulary has them."
    )


def count(encoder: Encoder, targets: Sequence[Target], split: Split) -> None:
    """Counts them in the split's remarks, and names the first of each kind in a notice."""
    tokenizer = encoder.tokenizer
    unknown = _unknown_id(encoder)
    altered = _altered_characters(encoder, targets)
    for target in targets:
        if unknown in target.ids and target.ids.count(unknown) > target.text.count(tokenizer.unk_token):
            if not split.remarks[UNKNOWN]:
                pieces = _unknown_pieces(encoder, target.text) or [target.text]
                _notice(split, target, pieces, f"so the model learns {tokenizer.unk_token} instead")
            split.remarks[UNKNOWN] += 1
        if lost := altered.intersection(target.text.strip()):
            if not split.remarks[ALTERED]:
                _notice(split, target, sorted(lost), "so the model learns another text")
            split.remarks[ALTERED] += 1


def count_in_blocks(encoder: Encoder, blocks: Examples, split: Split) -> Examples:
    """In running text every token may be a target. Gives the blocks back."""
    unknown = _unknown_id(encoder)
    if unknown is not None:
        split.remarks[UNKNOWN_IN_BLOCKS] += int((blocks["tokens/ids"] == unknown).sum())
    return blocks
