"""Tokenises a very long text in windows, since the tokenizers library needs over 150 bytes a character."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from trainer.tokenization.special_tokens import Template, fill_template

LONGEST_AT_ONCE = 2**18  # characters
WINDOW_CHARACTERS = 2**16
MARGIN_CHARACTERS = 2**9  # A token depends only on its own word, and words are far shorter than this.


class _Tokens(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2], in characters of the whole text


def is_long(text: str) -> bool:
    return len(text) > LONGEST_AT_ONCE


def _tokenise_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[_Tokens]:
    """Encodes each window with a margin on both sides, and keeps the tokens that start inside it."""
    first = 0
    for start in range(0, len(text) + 1, WINDOW_CHARACTERS):
        end = start + WINDOW_CHARACTERS
        encoding = backend.encode(text[first : end + MARGIN_CHARACTERS], add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + first
        starts = offsets[:, 0]
        own = (starts >= start) & (starts < end)
        yield _Tokens(np.array(encoding.ids, np.int32)[own], offsets[own])
        # Start the next margin on a token boundary, so that a run of one letter splits at the same places.
        first = end - MARGIN_CHARACTERS
        nearby = starts[(starts <= first) & (starts > first - MARGIN_CHARACTERS)]
        if len(nearby):
            first = int(nearby[-1])


def _list_ids(windows: list[np.ndarray]) -> list[int]:
    """Equal ids share one int object, which makes the list a fifth of the size."""
    ids = np.concatenate(windows)
    return np.arange(ids.max(initial=0) + 1).astype(object)[ids].tolist()


def read_ids(backend: tokenizers.Tokenizer, text: str, enough: int | None = None) -> list[int]:
    """Returns ids without special tokens. Stops reading the text once there are `enough` of them."""
    windows = []
    count = 0
    for tokens in _tokenise_windows(backend, text):
        windows.append(tokens.ids)
        count += len(tokens.ids)
        if enough is not None and count >= enough:
            break
    return _list_ids(windows)


class _Offsets(Sequence[Any]):
    """Behaves like a list of (start, end) tuples, in a tenth of the memory."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        found = self._array[index]
        return _Offsets(found) if isinstance(index, slice) else tuple(found.tolist())


class LongEncoding:
    """Stands in for the library's `Encoding` when a text or a pair is too long to encode in one call."""

    def __init__(self, backend: tokenizers.Tokenizer, texts: Sequence[str], template: Template) -> None:
        parts = [list(_tokenise_windows(backend, text)) for text in texts]
        ids = [_list_ids([tokens.ids for tokens in part]) for part in parts]
        self.ids, self.type_ids = fill_template(template, ids)
        self.sequence_ids: list[int | None] = []
        offsets = []
        for item in template:
            if item.special:
                self.sequence_ids.append(None)
                offsets.append(np.zeros([1, 2], np.int32))
            else:
                self.sequence_ids += [item.value] * len(ids[item.value])
                offsets += [tokens.offsets for tokens in parts[item.value]]
        self.offsets = _Offsets(np.concatenate(offsets))

    def __len__(self) -> int:
        return len(self.ids)

    def token_to_chars(self, token: int) -> tuple[int, int]:
        return self.offsets[token]
