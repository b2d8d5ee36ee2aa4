"""WordPiece, Unigram and BPE, each from non-empty words [n] to int32 ids [n, None]."""

import itertools
import math

import tensorflow as tf
import tensorflow_text as tf_text

from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.bpe import ByteFallbackBPE, ByteLevelBPE

# The shape invariants of loop variables.
_SCALAR = tf.TensorShape([])
_VECTOR = tf.TensorShape([None])


def subword_model(spec: dict, byte_level: bool) -> tf.Module:
    kind = spec["type"]
    if kind not in ("WordPiece", "Unigram", "BPE"):
        raise strings.unsupported(f"{kind} model")
    refused = [
        "dropout",
        "end_of_word_suffix",
        "continuing_subword_prefix" if kind == "BPE" else "byte_fallback",
    ]
    for option in refused:
        if spec.get(option):
            raise strings.unsupported(f"{kind} model with {option}")
    if kind == "BPE":
        return ByteLevelBPE(spec) if byte_level else ByteFallbackBPE(spec)
    if byte_level:
        raise strings.unsupported(f"{kind} model with a ByteLevel pre-tokenizer")
    return WordPiece(spec) if kind == "WordPiece" else Unigram(spec)


class WordPiece(tf.Module):
    def __init__(self, spec: dict) -> None:
        super().__init__()
        self.unknown = spec["unk_token"]
        self.longest = spec["max_input_chars_per_word"]
        # Ids have gaps where vocab.txt repeats a line.
        vocabulary = {piece: index for piece, index in spec["vocab"].items() if piece}
        self.ids = tf.constant(list(vocabulary.values()), tf.int32)
        self.pieces = tf_text.FastWordpieceTokenizer(
            list(vocabulary),
            suffix_indicator=spec["continuing_subword_prefix"],
            max_bytes_per_word=4 * self.longest + 1,
            token_out_type=tf.int32,
            unknown_token=self.unknown,
            no_pretokenization=True,
        )

    def __call__(self, words: tf.Tensor) -> tf.RaggedTensor:
        # The op's own limit counts bytes.
        too_long = tf.strings.length(words, unit="UTF8_CHAR") > self.longest
        indices = self.pieces.tokenize(tf.where(too_long, self.unknown, words))
        return indices.with_values(tf.gather(self.ids, indices.values))


class Unigram(tf.Module):
    """The best-scoring split of each word.

    SentencePiece's op adds scores in float32 and the tokenizers library in float64, so they break
    ties differently, as between "0" "00" and "00" "0". Hence a Viterbi search of our own.
    """

    _UNKNOWN_PENALTY = 10.0

    def __init__(self, spec: dict) -> None:
        super().__init__()
        if spec["unk_id"] is None:
            raise strings.unsupported("Unigram model without an unknown token")
        pieces, scores = zip(*spec["vocab"], strict=True)
        self.unknown = spec["unk_id"]
        self.longest = max(map(len, pieces))
        self.absent = len(pieces)
        self.ids = strings.table(dict(zip(pieces, itertools.count())), tf.string, tf.int32, self.absent)
        # After the pieces' scores: that of an absent piece, and that of an unknown character.
        self.scores = tf.constant([*scores, -math.inf, min(scores) - self._UNKNOWN_PENALTY], tf.float64)

    def __call__(self, words: tf.Tensor) -> tf.RaggedTensor:
        letters = strings.characters(words)
        ids, ends_a_token = self.split(letters)
        return strings.keep(letters.with_values(ids), ends_a_token)

    def split(self, letters: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
        """For each letter of the words: an id, and whether a token with that id ends there."""
        options = self._pieces_ending_at(letters.values)
        choices = self._choose(letters, tf.gather(self.scores, options))
        ids = tf.gather(options, choices, batch_dims=1)
        ids = tf.where(ids > self.absent, self.unknown, ids)
        ends_a_piece = self._on_best_path(self.longest - choices)
        indices = strings.keep(letters.with_values(tf.range(tf.size(ids))), ends_a_piece)
        unknown = tf.gather(ids, indices.values) == self.unknown
        goes_on = unknown & tf.roll(unknown, -1, 0) & (strings.positions_from_end(indices) > 0)
        return ids, tf.scatter_nd(indices.values[:, None], tf.cast(~goes_on, tf.int32), tf.shape(ids)) > 0

    def _pieces_ending_at(self, letters: tf.Tensor) -> tf.Tensor:
        """Ids [letters, longest], the longest piece first since it wins a tie."""
        single = self.ids.lookup(letters)
        columns = [tf.where(single == self.absent, self.absent + 1, single)]
        piece = letters
        for _ in range(self.longest - 1):
            piece = tf.concat([[b""], piece], 0)[:-1] + letters
            columns.append(self.ids.lookup(piece))
        return tf.stack(columns[::-1], axis=1)

    def _choose(self, letters: tf.RaggedTensor, scores: tf.Tensor) -> tf.Tensor:
        """For each letter, the column of the last piece in the best split of its word up to there."""
        # With the longest words first, those still being searched are always a prefix.
        order = tf.argsort(letters.row_lengths(), direction="DESCENDING")
        starts = tf.gather(letters.row_starts(), order)
        alive = tf.math.bincount(tf.cast(strings.positions(letters), tf.int32))

        def advance(offset: tf.Tensor, best: tf.Tensor, choices: tf.Tensor) -> tuple:
            count = alive[offset]
            at = starts[:count] + tf.cast(offset, tf.int64)
            best = best[:count]
            totals = best + tf.gather(scores, at)
            best = tf.concat([best[:, 1:], tf.reduce_max(totals, 1, keepdims=True)], 1)
            choice = tf.argmax(totals, 1, output_type=tf.int32)
            return offset + 1, best, tf.tensor_scatter_nd_update(choices, at[:, None], choice)

        # `best` holds the scores of the latest prefixes. Minus infinity keeps pieces within their word.
        first = tf.constant([[-math.inf] * (self.longest - 1) + [0]], tf.float64)
        initial = (0, tf.tile(first, [tf.size(starts), 1]), tf.zeros(tf.shape(scores)[:1], tf.int32))
        shapes = (_SCALAR, tf.TensorShape([None, self.longest]), _VECTOR)
        return tf.while_loop(lambda offset, *_: offset < tf.size(alive), advance, initial, shapes)[2]

    @staticmethod
    def _on_best_path(lengths: tf.Tensor) -> tf.Tensor:
        """Which letters end a piece. A word's first piece leads to the previous word's end, so one path,
        followed back from the last letter by ever doubling jumps, visits them all."""
        count = tf.size(lengths)
        jumps = tf.pad(tf.range(1, count + 1) - lengths, [[1, 0]])  # Index 0 is before the first letter.

        def double(jumps: tf.Tensor, visited: tf.Tensor) -> tuple:
            return tf.gather(jumps, jumps), tf.concat([visited, tf.gather(jumps, visited)], 0)

        initial = (jumps, count[None])
        _, visited = tf.while_loop(lambda _, visited: visited[-1] > 0, double, initial, (_VECTOR, _VECTOR))
        return tf.scatter_nd(visited[:, None], tf.ones_like(visited), [count + 1])[1:] > 0
