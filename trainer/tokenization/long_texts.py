"""Tokenises a very long text in windows. At once, the tokenizers library takes over 150 bytes a character."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from trainer.tokenization.special_tokens import Template, fill_template

LONGEST_AT_ONCE = 2**18  # characters
WINDOW_CHARACTERS = 2**16
MARGIN_CHARACTERS = 2**9  # far longer than a word, which is as far as a token depends on its neighbours


class _Tokens(NamedTuple):
    ids: np.ndarray
    offsets: np.ndarray  # [tokens, 2], in characters of the whole text


def is_long(text: str) -> bool:
    return len(text) > LONGEST_AT_ONCE


def _tokenise_windows(backend: tokenizers.Tokenizer, text: str) -> Iterator[_Tokens]:
    """A window is read with a margin on each side, and gives the tokens that start within it."""
    first = 0
    for start in range(0, len(text) + 1, WINDOW_CHARACTERS):
        end = start + WINDOW_CHARACTERS
        encoding = backend.encode(text[first : end + MARGIN_CHARACTERS], add_special_tokens=False)
        offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2) + first
        starts = offsets[:, 0]
        own = (starts >= start) & (starts < end)
        yield _Tokens(np.array(encoding.ids, np.int32)[own], offsets[own])
        # The next margin opens where a token does, so that a run of one letter is cut at the same places.
        first = end - MARGIN_CHARACTERS
        nearby = starts[(starts <= first) & (starts > first - MARGIN_CHARACTERS)]
        if len(nearby):
            first = int(nearby[-1])


def _list_ids(windows: list[np.ndarray]) -> list[int]:
    """Equal ids share one int object, which makes the list a fifth of the size."""
    ids = np.concatenate(windows)
    return np.arange(ids.max(initial=0) + 1).astype(object)[ids].tolist()


def read_ids(backend: tokenizers.Tokenizer, text: str, enough: int | None = None) -> list[int]:
    """Without special tokens. The rest of the text is not read once there are `enough`."""
    windows = []
    count = 0
    for tokens in _tokenise_windows(backend, text):
        windows.append(tokens.ids)
        count += len(tokens.ids)
        if enough is not None and count >= enough:
            break
    return _list_ids(windows)


class _Offsets(Sequence[Any]):
    """Reads as a list of (start, end), in a tenth of its memory."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        found = self._array[index]
        return _Offsets(found) if isinstance(index, slice) else tuple(found.tolist())


class LongEncoding:
    """What tasks use of the library's `Encoding`, for a text or a pair that is too long to have one."""

    def __init__(self, backend: tokenizers.Tokenizer, texts: Sequence[str], template: Template) -> None:
        parts = [list(_tokenise_windows(backend, text)) for text in texts]
        ids = [_list_ids([tokens.ids for tokens in part]) for part in parts]
        self.ids, self.type_ids = fill_template(template, ids)
        self.sequence_ids: list[int | None] = []
        offsets = []
        for slot in template:
            if slot.special:
                self.sequence_ids.append(None)
                offsets.append(np.zeros([1, 2], np.int32))
            else:
                self.sequence_ids += [slot.value] * len(ids[slot.value])
                offsets += [tokens.offsets for tokens in parts[slot.value]]
        self.offsets = _Offsets(np.concatenate(offsets))

    def __len__(self) -> int:
        return len(self.ids)

    def token_to_chars(self, token: int) -> tuple[int, int]:
        return self.offsets[token]
