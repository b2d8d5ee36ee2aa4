"""The tokenizers library's normalizers, each as steps from strings [n] to strings [n]."""

import base64
import functools
import re
from collections.abc import Callable

import numpy as np
import regex
import tensorflow as tf
import tensorflow_text as tf_text
from tokenizers import normalizers

from trainer.serving.tokenizer import strings

Step = Callable[[tf.Tensor], tf.Tensor]

# Spaces and letters with counts, such as " {2,}", mean the same to every regex engine.
_PORTABLE_PATTERN = re.compile(r"([\w ▁](\+|\{[1-9]\d*,?\d*\})?)+")


def flatten_sequence(spec: dict | None, key: str) -> list[dict]:
    """Lists the parts of a normalizer or a pre-tokenizer. A Sequence keeps its parts under `key`."""
    if spec and spec["type"] == "Sequence":
        return [piece for part in spec[key] for piece in flatten_sequence(part, key)]
    return [spec] if spec else []


def normalizer_steps(spec: dict) -> list[Step]:
    match spec:
        case {"type": "BertNormalizer"}:
            return _bert_steps(spec)
        case {"type": "NFC" | "NFD" | "NFKC" | "NFKD" as form}:
            return [functools.partial(_normal_form, form=form)]
        case {"type": "Lowercase" | "StripAccents" | "Nmt" as name}:
            return [CharacterMap(_find_changes(getattr(normalizers, name)()))]
        case {"type": "Strip", "strip_left": left, "strip_right": right}:
            return [strings.strip_left] * left + [strings.strip_right] * right
        case {"type": "Replace", "pattern": {"String": text}} if text:
            return [_replace(strings.literal(text), spec["content"])]
        case {"type": "Replace", "pattern": {"Regex": pattern}}:
            if not _PORTABLE_PATTERN.fullmatch(pattern):
                raise strings.unsupported(f"Replace normalizer with the pattern {pattern!r}")
            return [_replace(pattern, spec["content"])]
        case {"type": "Precompiled", "precompiled_charsmap": rules} if rules:
            return [Precompiled(base64.b64decode(rules))]
    raise strings.unsupported(f"{spec['type']} normalizer")


def _bert_steps(spec: dict) -> list[Step]:
    clean = spec["clean_text"]
    chinese = spec["handle_chinese_chars"]
    lower = spec["lowercase"]
    if not (lower if spec["strip_accents"] is None else spec["strip_accents"]):
        return [CharacterMap(_find_changes(normalizers.BertNormalizer(clean, chinese, False, lower)))]
    # Only NFD looks at a character's neighbours: it reorders marks.
    return [
        CharacterMap(_find_changes(normalizers.BertNormalizer(clean, chinese, False, False))),
        functools.partial(_normal_form, form="NFD"),
        CharacterMap(_find_changes(normalizers.BertNormalizer(False, False, True, lower))),
    ]


def _replace(pattern: str, content: str) -> Step:
    return functools.partial(tf.strings.regex_replace, pattern=pattern, rewrite=content.replace("\\", "\\\\"))


def _find_changes(normalizer: normalizers.Normalizer) -> dict[str, str]:
    normalize = normalizer.normalize_str
    found = strings.candidates(lambda block: normalize(block) != block)
    return {old: new for old in found if (new := normalize(old)) != old}


class CharacterMap(tf.Module):
    """Replaces characters one by one."""

    def __init__(self, changes: dict) -> None:
        super().__init__()
        # A table cannot be empty.
        self.changes = strings.table(changes or {"": ""}, tf.string, tf.string, strings.MARK)

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        old = strings.characters(texts)
        new = self.changes.lookup(old.values)
        return strings.join(old.with_values(tf.where(new == strings.MARK, old.values, new)))


def _normal_form(texts: tf.Tensor, form: str) -> tf.Tensor:
    pieces, disputed = strings.alternate(texts, f"[{_disputed_characters()}]+")
    normal = tf.where(disputed, pieces.values, tf_text.normalize_utf8(pieces.values, form))
    return strings.join(pieces.with_values(normal))


@functools.cache
def _disputed_characters() -> str:
    """Characters that TensorFlow normalizes, but that the tokenizers library's older tables lack."""
    known = strings.all_characters()[:0x20000]  # Later planes gain no marks or decompositions.
    # The marks around a character change places exactly when it is a mark itself.
    probes = [f"\u0345{character}\u0334" for character in known]
    with tf.init_scope():
        ours = [text.decode() for text in tf_text.normalize_utf8(probes, "NFKD").numpy()]
    theirs = map(normalizers.NFKD().normalize_str, probes)
    disputed = {old: new for old, new, other in zip(known, ours, theirs, strict=True) if new != other}
    # A new letter's parts must not be composed into it either. They all lie beyond the first plane.
    parts = {part for new in disputed.values() for part in new if part > "\uffff"}
    return strings.ranges({*disputed, *parts, "\uffff"})  # U+FFFF never changes, and a class cannot be empty.


class Precompiled(CharacterMap):
    """SentencePiece's rules as the tokenizers library applies them, which is not how SentencePiece does.

    A grapheme of under six bytes is replaced whole by the shortest rule that starts it. Any other
    grapheme is replaced character by character.
    """

    LONGEST = 5

    def __init__(self, blob: bytes) -> None:
        super().__init__(_read_short_rules(blob))
        marks = members(r"\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}")
        normalize = normalizers.Precompiled(blob).normalize_str
        if normalize("ª") == "a":
            # Only a mark that the library knows makes this grapheme long enough to keep its accent.
            marks = "".join(mark for mark in marks if normalize(f"ª\u0301{mark}").startswith("a\u0301"))
        self.grapheme = _grapheme_pattern(marks)

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        graphemes = strings.cut(texts, self.grapheme, rb"\0" + strings.MARK)
        new = super().__call__(graphemes.values)
        short = tf.strings.length(graphemes.values) <= self.LONGEST
        for length in range(self.LONGEST, 0, -1):
            rule = self.changes.lookup(tf.strings.substr(graphemes.values, 0, length))
            new = tf.where(short & (rule != strings.MARK), rule, new)
        return strings.join(graphemes.with_values(new))


def _read_short_rules(blob: bytes) -> dict[bytes, bytes]:
    """Reads the rules short enough to apply. The blob has a size, a Darts double-array trie and strings."""
    size = int.from_bytes(blob[:4], "little")
    units = np.frombuffer(blob, "<u4", size // 4, 4).astype(np.int64)
    targets = blob[4 + size :]
    labels = units & 0x800000FF
    offsets = (units >> 10) << ((units & 0x200) >> 6)
    letters = np.arange(1, 256)
    rules = {}
    nodes = [(b"", offsets[0])]
    while nodes:
        prefix, base = nodes.pop()
        for letter in letters[labels[base ^ letters] == letters].tolist():
            key = prefix + bytes([letter])
            node = base ^ letter
            if units[node] & 0x100:
                start = units[node ^ offsets[node]] & 0x7FFFFFFF
                rules[key] = targets[start : targets.index(0, start)]
            elif len(key) < Precompiled.LONGEST:
                nodes.append((key, node ^ offsets[node]))
    return rules


def members(properties: str) -> str:
    return "".join(regex.findall(f"[{properties}]+", strings.all_characters()))


@functools.cache
def _grapheme_pattern(marks: str) -> str:
    """An extended grapheme cluster, after table 1b of Unicode's annex 29."""

    def spelled(properties: str) -> str:
        return f"[{strings.ranges(members(properties))}]"

    lead, vowel, trail, open_syllable, closed_syllable, flag, before, extend = (
        spelled(rf"\p{{GCB={name}}}") for name in ("L", "V", "T", "LV", "LVT", "RI", "Prepend", "Extend")
    )
    control = spelled(r"\p{GCB=Control}\r\n")
    picture = spelled(r"\p{Extended_Pictographic}")
    consonant = spelled(r"\p{InCB=Consonant}")
    linker = spelled(r"\p{InCB=Linker}")
    linking = spelled(r"\p{InCB=Extend}\p{InCB=Linker}")
    cores = [
        f"{lead}*(?:{vowel}+|{open_syllable}{vowel}*|{closed_syllable}){trail}*|{lead}+|{trail}+",
        f"{flag}{flag}",
        rf"{picture}(?:{extend}*\x{{200d}}{picture})*",
        f"{consonant}(?:{linking}*{linker}{linking}*{consonant})+",
        f"[^{control[1:]}",
    ]
    return rf"\r\n|{control}|{before}*(?:{'|'.join(cores)})[{strings.ranges(marks)}]*"
