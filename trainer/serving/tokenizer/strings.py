"""String operations that the stages of a graph tokenizer share.

TensorFlow, Python and the tokenizers library each carry another version of Unicode. So no pattern
here says `\\p{L}` or `\\s`: classes are spelled out, from what the tokenizers library itself does.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

import tensorflow as tf
from tokenizers import Regex, pre_tokenizers

from trainer.errors import UserError

# Valid UTF-8 never holds this byte, so it can mark a position in any text.
MARK = b"\xff"


def unsupported(piece: str) -> UserError:
    return UserError(
        f"The tokenizer cannot go into a SavedModel: its {piece} has no exact counterpart in TensorFlow. "
        "Tokenize in the client and send token ids instead."
    )


@functools.cache
def all_characters() -> str:
    return "".join(map(chr, itertools.chain(range(0xD800), range(0xE000, sys.maxunicode + 1))))


def candidates(affected: Callable[[str], bool]) -> Iterator[str]:
    """The characters of every block that `affected` holds for. Asking by block skips most of Unicode."""
    characters = all_characters()
    for start in range(0, len(characters), 256):
        if affected(block := characters[start : start + 256]):
            yield from block


def literal(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)


def ranges(characters: Iterable[str]) -> str:
    """Returns the characters as ranges, for use between the brackets of a regular expression."""
    codes = enumerate(sorted(set(map(ord, characters))))
    runs = ([code for _, code in run] for _, run in itertools.groupby(codes, lambda pair: pair[1] - pair[0]))
    return "".join(f"\\x{{{run[0]:x}}}-\\x{{{run[-1]:x}}}" for run in runs)


@functools.cache
def library_ranges(character_class: str) -> str:
    """The inside of a class such as `\\p{L}`, as the tokenizers library understands it."""
    keep = pre_tokenizers.Split(Regex(f"{character_class}+"), "removed", invert=True)
    return ranges("".join(run for run, _ in keep.pre_tokenize_str(all_characters())))


def strip_left(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(texts, "^[" + library_ranges(r"\s") + "]+", "")


def strip_right(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(texts, "[" + library_ranges(r"\s") + "]+$", "")


@functools.cache
def _python_spaces() -> str:
    return f"[{ranges(filter(str.isspace, all_characters()))}]+"


def python_strip(texts: tf.Tensor, right: bool = True) -> tf.Tensor:
    """As `str.strip`, or `str.lstrip`."""
    texts = tf.strings.regex_replace(texts, f"^{_python_spaces()}", "", replace_global=False)
    return tf.strings.regex_replace(texts, f"{_python_spaces()}$", "") if right else texts


def valid(texts: tf.Tensor) -> tf.Tensor:
    """Malformed bytes become U+FFFD, which also frees the byte that marks cuts."""
    return tf.strings.unicode_transcode(tf.ensure_shape(texts, [None]), "UTF-8", "UTF-8")


def cut(texts: tf.Tensor, pattern: str, rewrite: bytes = MARK + rb"\0" + MARK) -> tf.RaggedTensor:
    """Rewrites each match and splits at the marks, leaving no empty piece. By default, isolates matches."""
    pieces = tf.strings.split(tf.strings.regex_replace(texts, pattern, rewrite), MARK)
    return keep(pieces, pieces.values != b"")


def alternate(texts: tf.Tensor, pattern: str) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Each text as gap, match, gap, ..., gap, and which of the flat pieces are matches."""
    pieces = tf.strings.split(tf.strings.regex_replace(texts, pattern, MARK + rb"\0" + MARK), MARK)
    return pieces, positions(pieces) % 2 == 1


def characters(texts: tf.Tensor) -> tf.RaggedTensor:
    # tf.strings.unicode_split would replace noncharacters such as U+FFFF.
    return cut(texts, "(?s).", rb"\0" + MARK)


def join(pieces: tf.RaggedTensor) -> tf.Tensor:
    return tf.strings.unsorted_segment_join(pieces.values, pieces.value_rowids(), pieces.nrows())


def positions(rows: tf.RaggedTensor) -> tf.Tensor:
    """Each flat value's index within its row."""
    return tf.ragged.range(rows.row_lengths()).values


def positions_from_end(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.gather(rows.row_lengths(), rows.value_rowids()) - 1 - positions(rows)


def row_sums(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.math.unsorted_segment_sum(rows.values, rows.value_rowids(), rows.nrows())


def keep(rows: tf.RaggedTensor, wanted: tf.Tensor) -> tf.RaggedTensor:
    """Filters by a flat mask, with far fewer ops than tf.ragged.boolean_mask."""
    kept_before = tf.pad(tf.cumsum(tf.cast(wanted, tf.int64)), [[1, 0]])
    values = tf.gather(rows.values, tf.where(wanted)[:, 0])
    return tf.RaggedTensor.from_row_splits(values, tf.gather(kept_before, rows.row_splits), validate=False)


def regroup(outer: tf.RaggedTensor, inner: tf.RaggedTensor) -> tf.RaggedTensor:
    """`inner` has a row for each value of `outer`. Concatenates those that belong to one row of `outer`."""
    splits = tf.gather(inner.row_splits, outer.row_splits)
    return tf.RaggedTensor.from_row_splits(inner.values, splits, validate=False)


def table(
    entries: dict, key_type: tf.DType, value_type: tf.DType, missing: object
) -> tf.lookup.StaticHashTable:
    keys = tf.constant(list(entries), key_type)
    values = tf.constant(list(entries.values()), value_type)
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), missing)
