"""The words of a text that was not given as a list of words, and where they lie in it."""

import regex

# Each is the inside of a character class. serving/signatures/tagging.py splits by the same two.
SPACES = r"\s\x1c-\x1f"
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"
_IDEOGRAPHS = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
WORDS_BY_THEMSELVES = _PUNCTUATION + _IDEOGRAPHS

_WORD = regex.compile(f"[{WORDS_BY_THEMSELVES}]|[^{WORDS_BY_THEMSELVES}{SPACES}]+")


def split_words(text: str) -> list[str]:
    """As BERT does: at white space, and round each punctuation mark and Chinese character."""
    return _WORD.findall(text)


def locate_words(words: list[str], text: str) -> list[int]:
    """Where each word starts, given that only white space lies between them."""
    starts = []
    end = 0
    for word in words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    return starts
