"""A text of any length, tokenised in bounded memory to the ids that it has as a whole."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from more_itertools import chunked

from trainer.tokenization.tokenizer import Encoder

WINDOW_CHARACTERS = 2**14
MARGIN_CHARACTERS = 2**9  # far longer than a word, which is as far as a token depends on its neighbours
_WINDOWS_AT_ONCE = 32


class _Window(NamedTuple):
    """Some pieces of the text, with margins so that their first and last tokens are the true ones."""

    text: str
    seams: list[int]  # where in `text` the first piece starts, and where each piece ends


def _groups(pieces: Iterable[str]) -> Iterator[list[str]]:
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


def _windows(pieces: Iterable[str]) -> Iterator[_Window]:
    before = ""
    for group, following in itertools.pairwise(itertools.chain(_groups(pieces), [[]])):
        own = "".join(group)
        after = "".join(following)[:MARGIN_CHARACTERS]
        seams = list(itertools.accumulate(map(len, group), initial=len(before)))
        yield _Window(before + own + after, seams)
        before = own[-MARGIN_CHARACTERS:]


def _encoded(encoder: Encoder, pieces: Iterable[str]) -> Iterator[tuple[_Window, Any]]:
    for windows in chunked(_windows(pieces), _WINDOWS_AT_ONCE):
        yield from zip(windows, encoder.located([window.text for window in windows]), strict=True)


def tokens_before(encoding: Any, character: int) -> int:
    """How many tokens lie wholly before this place in the text."""
    if not character:
        return 0
    return bisect.bisect_right(
        range(len(encoding)), character, key=lambda token: encoding.token_to_chars(token)[1]
    )


def ids_of(encoder: Encoder, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the pieces' joined text, some thousands at a time."""
    slices = (
        piece[start : start + WINDOW_CHARACTERS]
        for piece in pieces
        for start in range(0, len(piece), WINDOW_CHARACTERS)
    )
    for window, encoding in _encoded(encoder, slices):
        start = tokens_before(encoding, window.seams[0])
        end = tokens_before(encoding, window.seams[-1])
        yield encoding.ids[start:end]


def ids_of_each(encoder: Encoder, texts: Sequence[str]) -> Iterator[list[int]]:
    """The ids of separate texts. One that is larger than a batch of windows is tokenised in those."""
    most = _WINDOWS_AT_ONCE * WINDOW_CHARACTERS
    usual = encoder.ids([text if len(text) <= most else "" for text in texts])
    for text, ids in zip(texts, usual, strict=True):
        yield ids if len(text) <= most else list(itertools.chain.from_iterable(ids_of(encoder, [text])))


def ids_by_piece(encoder: Encoder, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The same ids, as a list for each piece. A token goes to the piece that it ends in."""
    for window, encoding in _encoded(encoder, pieces):
        ids = encoding.ids
        places = [tokens_before(encoding, seam) for seam in window.seams]
        yield from (ids[start:end] for start, end in itertools.pairwise(places))
