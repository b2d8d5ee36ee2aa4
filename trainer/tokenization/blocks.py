"""Tokenises running text in bounded memory, giving the ids that it would have as one string."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from more_itertools import chunked, flatten, sliced

from trainer.tokenization.long_texts import MARGIN_CHARACTERS
from trainer.tokenization.tokenizer import Tokenizer

WINDOW_CHARACTERS = 2**14
_WINDOWS_AT_ONCE = 32


class _Window(NamedTuple):
    """Consecutive pieces, with text around them so that the tokens at their edges come out right."""

    text: str
    boundaries: list[int]  # where in `text` the first piece starts, and where each piece ends


def _group_pieces(pieces: Iterable[str]) -> Iterator[list[str]]:
    group: list[str] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece)
        if size >= WINDOW_CHARACTERS:
            yield group
            group = []
            size = 0
    if group:
        yield group


def _make_windows(pieces: Iterable[str]) -> Iterator[_Window]:
    before = ""
    for group, following in itertools.pairwise(itertools.chain(_group_pieces(pieces), [[]])):
        own = "".join(group)
        after = "".join(following)[:MARGIN_CHARACTERS]
        boundaries = list(itertools.accumulate(map(len, group), initial=len(before)))
        yield _Window(before + own + after, boundaries)
        before = own[-MARGIN_CHARACTERS:]


def _encode_windows(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[tuple[_Window, Any]]:
    for windows in chunked(_make_windows(pieces), _WINDOWS_AT_ONCE):
        encodings = tokenizer.encode_with_offsets([window.text for window in windows])
        yield from zip(windows, encodings, strict=True)


def count_tokens_before(encoding: Any, character: int) -> int:
    """Counts the tokens that end at or before this character offset."""
    if not character:
        return 0
    tokens = range(len(encoding))
    return bisect.bisect_right(tokens, character, key=lambda token: encoding.token_to_chars(token)[1])


def ids_of(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """Yields the ids of the concatenated pieces, a few thousand at a time."""
    slices = flatten(sliced(piece, WINDOW_CHARACTERS) for piece in pieces)
    for window, encoding in _encode_windows(tokenizer, slices):
        start = count_tokens_before(encoding, window.boundaries[0])
        end = count_tokens_before(encoding, window.boundaries[-1])
        yield encoding.ids[start:end]


def ids_of_each(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[list[int]]:
    """Yields the ids of each text. A very long text is streamed, to bound the memory."""
    max_characters = _WINDOWS_AT_ONCE * WINDOW_CHARACTERS
    usual = tokenizer.ids([text if len(text) <= max_characters else "" for text in texts])
    for text, ids in zip(texts, usual, strict=True):
        is_streamed = len(text) > max_characters
        yield list(flatten(ids_of(tokenizer, [text]))) if is_streamed else ids


def ids_by_piece(tokenizer: Tokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """Like `ids_of`, but yields a list for each piece. A token belongs to the piece that it ends in."""
    for window, encoding in _encode_windows(tokenizer, pieces):
        ids = encoding.ids
        cuts = [count_tokens_before(encoding, boundary) for boundary in window.boundaries]
        yield from (ids[start:end] for start, end in itertools.pairwise(cuts))
