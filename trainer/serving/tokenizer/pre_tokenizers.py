"""The tokenizers library's pre-tokenizers, each as steps from strings [n] to their words [n, None]."""

import functools
from collections.abc import Callable

import tensorflow as tf
from tokenizers import pre_tokenizers

from trainer.serving.tokenizer import strings

Step = Callable[[tf.Tensor], tf.RaggedTensor]


def _split_pattern(alphanumeric: str, word: str, number: str, other: str, spaces: str) -> str:
    contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    return rf"{contraction}|[^\r\n{alphanumeric}]?{word}+|{number}| ?[^{other}]+[\r\n]*|{spaces}"


# The patterns of Llama 3, Qwen 2 and 3, and Qwen3.5, each with what a word holds and the digits of a number.
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLIT_PATTERNS = {
    _split_pattern(r"\p{L}\p{N}", word, rf"\p{{N}}{digits}", rf"\s{letters}\p{{N}}", _SPACES): (
        letters,
        digits,
    )
    for word, letters in ((r"\p{L}", r"\p{L}"), (r"[\p{L}\p{M}]", r"\p{L}\p{M}"))
    for digits in ("", "{1,3}")
}


def word_steps(spec: dict) -> list[Step]:
    match spec:
        case {"type": "BertPreTokenizer" | "WhitespaceSplit" as name}:
            return _character_steps(getattr(pre_tokenizers, name)())
        case {"type": "Digits", "individual_digits": True}:
            return _character_steps(pre_tokenizers.Digits(individual_digits=True))
        case {"type": "Metaspace", "prepend_scheme": "always" | "never"}:
            return [functools.partial(_metaspace, spec=spec)]
        case {"type": "Metaspace", "prepend_scheme": scheme}:
            raise strings.unsupported(f"Metaspace pre-tokenizer with prepend_scheme {scheme!r}")
        case {"type": "ByteLevel", "add_prefix_space": prefix, "use_regex": split}:
            return ([_add_prefix_space] if prefix else []) + (_gpt2_steps() if split else [])
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}:
            return [functools.partial(strings.cut, pattern=" ", rewrite=rb"\0" + strings.MARK)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return _split_steps(pattern)
    raise strings.unsupported(f"{spec['type']} pre-tokenizer")


def _character_steps(pre_tokenizer: pre_tokenizers.PreTokenizer) -> list[Step]:
    """For a pre-tokenizer that drops some characters and makes others words of their own."""

    def words(text: str) -> int:
        return len(pre_tokenizer.pre_tokenize_str(f"a{text}a"))

    counts = {character: words(character) for character in strings.candidates(lambda block: words(block) > 1)}
    steps: list[Step] = []
    for count, rewrite in ((2, strings.MARK), (3, strings.MARK + rb"\0" + strings.MARK)):
        if members := strings.ranges(character for character in counts if counts[character] == count):
            steps.append(functools.partial(strings.cut, pattern=f"[{members}]", rewrite=rewrite))
    return steps


def _ensure_prefix(texts: tf.Tensor, prefix: str) -> tf.Tensor:
    present = tf.strings.substr(texts, 0, len(prefix.encode())) == prefix
    return tf.where(present, texts, prefix + texts)


def _as_single_words(texts: tf.Tensor) -> tf.RaggedTensor:
    return tf.RaggedTensor.from_uniform_row_length(texts, tf.constant(1, tf.int64), validate=False)


def _add_prefix_space(texts: tf.Tensor) -> tf.RaggedTensor:
    return _as_single_words(_ensure_prefix(texts, " "))


def _metaspace(texts: tf.Tensor, spec: dict) -> tf.RaggedTensor:
    space = spec["replacement"]
    texts = tf.strings.regex_replace(texts, " ", space)
    if spec["prepend_scheme"] == "always":
        texts = _ensure_prefix(texts, space)
    if not spec["split"]:
        return _as_single_words(texts)
    return strings.cut(texts, strings.literal(space), strings.MARK + rb"\0")


def _gpt2_steps() -> list[Step]:
    letter, digit, space = map(strings.library_ranges, (r"\p{L}", r"\p{N}", r"\s"))
    word = f"'(?:s|t|re|ve|m|ll|d)| ?[{letter}]+| ?[{digit}]+| ?[^{space}{letter}{digit}]+|[{space}]+"
    return [
        # RE2 has no look-ahead for GPT-2's `\s+(?!\S)`, so the last space of a run is cut off first.
        functools.partial(strings.cut, pattern=f"[{space}][^{space}]", rewrite=strings.MARK + rb"\0"),
        functools.partial(strings.cut, pattern=word),
    ]


def _split_steps(pattern: str) -> list[Step]:
    """RE2 has no look-ahead, so only patterns for which a cut can stand in for it are accepted."""
    if pattern not in _SPLIT_PATTERNS:
        raise strings.unsupported(f"Split pre-tokenizer with the pattern {pattern!r}")
    letters, digits = _SPLIT_PATTERNS[pattern]
    classes = (r"[\p{L}\p{N}]", f"[{letters}]", r"\p{N}", r"\s", r"[^\S\r\n]")
    alphanumeric, letter, digit, space, blank = map(strings.library_ranges, classes)
    spaces = rf"[{space}]*[\r\n]+|[{space}]+"
    word = _split_pattern(alphanumeric, f"[{letter}]", f"[{digit}]{digits}", space + letter + digit, spaces)
    return [
        # The last space of a run starts a word, unless it is a line break.
        functools.partial(strings.cut, pattern=f"[{blank}][^{space}]", rewrite=strings.MARK + rb"\0"),
        functools.partial(strings.cut, pattern=word),
    ]
