"""Warns of targets that the vocabulary cannot represent, since the model could never generate them."""

from collections.abc import Sequence

from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.tokenization.tokenizer import Tokenizer

EMPTY = "with an empty target"
UNKNOWN = "with unknown tokens in the target"
ALTERED = "with target characters that the tokenizer drops or changes"
UNKNOWN_IN_BLOCKS = "unknown tokens, for text that the tokenizer cannot write"
_MAX_SHOWN = 8

Target = tuple[str, list[int], str]  # its text, its ids, and where in the file it is


def _find_unknown_pieces(tokenizer: Tokenizer, text: str) -> list[str]:
    (encoding,) = tokenizer.encode_with_offsets([text])
    tokens = zip(encoding.ids, encoding.offsets, strict=True)
    return [text[start:end] for token, (start, end) in tokens if token == tokenizer.tokenizer.unk_token_id]


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """GPT-2 can write anything, and its unknown token is only another name for its end token."""
    unknown = tokenizer.tokenizer.unk_token_id
    return None if unknown == tokenizer.tokenizer.eos_token_id else unknown


def _find_altered_characters(tokenizer: Tokenizer, targets: Sequence[str]) -> set[str]:
    """Finds characters that do not survive encoding and decoding. Case and spaces are ignored."""
    present = set().union(*targets)
    letters = sorted(character for character in present if not character.isspace())
    unknown = _unknown_id(tokenizer)
    altered = set()
    for letter, ids in zip(letters, tokenizer.ids(letters), strict=True):
        written = tokenizer.backend.decode(ids, skip_special_tokens=False).strip()
        if unknown not in ids and written.casefold() != letter.casefold():
            altered.add(letter)
    (two_lines,) = tokenizer.ids(["a\nb"])
    if "\n" not in tokenizer.backend.decode(two_lines):
        altered.add("\n")
    return altered


def _warn_of_target(split: Split, where: str, pieces: Sequence[str], fate: str) -> None:
    shown = ", ".join(repr(piece[:20]) for piece in list(dict.fromkeys(pieces))[:_MAX_SHOWN])
    split.notice(
        f"{where}: the tokenizer cannot write {shown} in the target, {fate}. The summary counts such "
        "rows. Replace these characters, or choose a model whose vocabulary has them."
    )


def count_in_targets(tokenizer: Tokenizer, targets: Sequence[Target], split: Split) -> None:
    """Counts targets with unknown tokens or lost characters, and warns about the first of each kind."""
    unk_token = tokenizer.tokenizer.unk_token
    unknown = _unknown_id(tokenizer)
    altered = _find_altered_characters(tokenizer, [text for text, _, _ in targets])
    for text, ids, where in targets:
        if unknown in ids and ids.count(unknown) > text.count(unk_token):
            if not split.remarks[UNKNOWN]:
                pieces = _find_unknown_pieces(tokenizer, text) or [text]
                _warn_of_target(split, where, pieces, f"so the model learns {unk_token} instead")
            split.remarks[UNKNOWN] += 1
        if lost := altered.intersection(text.strip()):
            if not split.remarks[ALTERED]:
                _warn_of_target(split, where, sorted(lost), "so the model learns another text")
            split.remarks[ALTERED] += 1


def count_in_blocks(tokenizer: Tokenizer, blocks: Examples, split: Split) -> Examples:
    """Counts unknown tokens in blocks of running text, where any token may be a target. Returns `blocks`."""
    unknown = _unknown_id(tokenizer)
    if unknown is not None:
        split.remarks[UNKNOWN_IN_BLOCKS] += int((blocks["tokens/ids"] == unknown).sum())
    return blocks
