"""A Hugging Face tokenizer as TensorFlow ops that give the same ids, for use inside a SavedModel.

The stages are those of the tokenizers library: added tokens, normalizer, pre-tokenizer, subword
model, truncation and post-processor. A piece that cannot be copied exactly is refused.
"""

import json
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainer.errors import UserError
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.normalizers import flatten_sequence, normalizer_steps
from trainer.serving.tokenizer.pre_tokenizers import word_steps
from trainer.serving.tokenizer.subwords import subword_model
from trainer.tokenization.special_tokens import read_templates


class AddedTokens(tf.Module):
    """Finds tokens such as [MASK] in the text, and leaves the text between them to the next stage."""

    def __init__(self, tokens: dict[str, dict]) -> None:
        super().__init__()
        for token in tokens.values():
            if token["single_word"]:
                raise strings.unsupported(f"added token {token['content']!r} with single_word")
        self.pattern = "|".join(map(strings.literal, sorted(tokens, key=len, reverse=True)))
        if tokens:
            ids = {text: token["id"] for text, token in tokens.items()}
            self.ids = strings.table(ids, tf.string, tf.int32, -1)
        self.lstrip_ids = [token["id"] for token in tokens.values() if token["lstrip"]]
        self.rstrip_ids = [token["id"] for token in tokens.values() if token["rstrip"]]

    def __call__(self, texts: tf.Tensor, encode: Callable[[tf.Tensor], tf.RaggedTensor]) -> tf.RaggedTensor:
        if not self.pattern:
            return encode(texts)
        pieces, is_token = strings.alternate(texts, self.pattern)
        ids = tf.where(is_token, self.ids.lookup(pieces.values), -1)
        gaps = tf.where(is_token, b"", pieces.values)
        # A row starts and ends with a gap, so a token's neighbours are in its own row.
        sides = (self.lstrip_ids, -1, strings.strip_right), (self.rstrip_ids, 1, strings.strip_left)
        for token_ids, shift, strip in sides:
            if token_ids:
                is_stripped = tf.reduce_any(tf.roll(ids, shift, 0)[:, None] == list(token_ids), 1)
                gaps = tf.where(is_stripped, strip(gaps), gaps)
        tokens = tf.RaggedTensor.from_row_lengths(ids[is_token], tf.cast(is_token, tf.int64), validate=False)
        return strings.regroup(pieces, tf.concat([tokens, encode(gaps)], 1))


class GraphTokenizer(tf.Module):
    """Maps `text` and an optional `pair`, strings [batch], to ragged `(ids, type_ids)`.

    They equal those of `tokenizer(text, pair, truncation=True, max_length=max_length)` on a batch.
    Build it outside any tf.function, and keep it as an attribute of whatever is saved.
    """

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        super().__init__()
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise strings.unsupported(f"Python implementation, {type(tokenizer).__name__},")
        if tokenizer.split_special_tokens:
            raise strings.unsupported("split_special_tokens setting")
        backend = tokenizer.backend_tokenizer
        spec = json.loads(backend.to_str())
        self.max_length = max_length
        self.truncate_left = tokenizer.truncation_side == "left"
        self.templates = read_templates(backend)

        splitters = flatten_sequence(spec["pre_tokenizer"], "pretokenizers")
        self.word_steps = [step for splitter in splitters for step in word_steps(splitter)]
        byte_level = [splitter["type"] == "ByteLevel" for splitter in splitters]
        if any(byte_level[:-1]):
            raise strings.unsupported("pre-tokenizer after ByteLevel")
        normalizers = flatten_sequence(spec["normalizer"], "normalizers")
        self.normalizer_steps = [step for normalizer in normalizers for step in normalizer_steps(normalizer)]
        self.subwords = subword_model(spec["model"], any(byte_level))

        normalize = backend.normalizer.normalize_str if backend.normalizer is not None else str
        added = spec["added_tokens"]
        self.raw_tokens = AddedTokens({token["content"]: token for token in added if not token["normalized"]})
        normalized = {normalize(token["content"]): token for token in added if token["normalized"]}
        self.normalized_tokens = AddedTokens(normalized)

    def __call__(
        self, text: tf.Tensor, pair: tf.Tensor | None = None
    ) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        template = self.templates[pair is not None]
        room = self.max_length - sum(item.special for item in template)
        if room < 1:
            raise UserError(
                f"Data.max_length is {self.max_length}, which leaves no room beside the special tokens. "
                f"Set it to {self.max_length - room + 1} or more."
            )
        # String ops run only on the CPU, and the small loops between them would crawl on a GPU.
        with tf.device("CPU"):
            rows = tf.size(text)
            encoded = self.encode(text if pair is None else tf.concat([text, pair], 0))
            lengths = encoded.row_lengths()
            if pair is None:
                kept = tf.minimum(lengths, room)
            else:
                kept = _longest_first(lengths[:rows], lengths[rows:], room)
            encoded = self.truncate(encoded, tf.gather(kept, encoded.value_rowids()))
            texts = [encoded] if pair is None else [encoded[:rows], encoded[rows:]]
            return self.add_special_tokens(*texts)

    def truncate(self, ids: tf.RaggedTensor, limit: tf.Tensor | int) -> tf.RaggedTensor:
        positions = strings.positions_from_end(ids) if self.truncate_left else strings.positions(ids)
        return strings.keep(ids, positions < limit)

    def add_special_tokens(self, *texts: tf.RaggedTensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Adds the special tokens to texts or pairs. Returns the ids and the token type ids."""
        template = self.templates[len(texts) > 1]
        lengths = tf.ones([texts[0].nrows(tf.int32)], tf.int64)
        ones = tf.RaggedTensor.from_row_lengths(tf.ones_like(lengths, tf.int32), lengths, validate=False)
        parts = [ones * item.value if item.special else texts[item.value] for item in template]
        types = [tf.zeros_like(part) + item.type_id for part, item in zip(parts, template, strict=True)]
        return tf.concat(parts, 1), tf.concat(types, 1)

    def encode(
        self, texts: tf.Tensor, subwords: Callable[[tf.Tensor], tf.RaggedTensor] | None = None
    ) -> tf.RaggedTensor:
        """Returns ids without truncation or special tokens. `subwords` replaces the subword model."""

        def encode_normalized(texts: tf.Tensor) -> tf.RaggedTensor:
            words = self.words(texts)
            distinct, index = tf.unique(words.values)
            return strings.regroup(words, tf.gather((subwords or self.subwords)(distinct), index))

        def encode_raw(texts: tf.Tensor) -> tf.RaggedTensor:
            return self.normalized_tokens(self.normalized(texts), encode_normalized)

        with tf.device("CPU"):
            return self.raw_tokens(strings.valid(texts), encode_raw)

    def normalized(self, texts: tf.Tensor) -> tf.Tensor:
        for step in self.normalizer_steps:
            texts = step(texts)
        return texts

    def words(self, texts: tf.Tensor) -> tf.RaggedTensor:
        present = texts != b""
        words = tf.RaggedTensor.from_row_lengths(texts[present], tf.cast(present, tf.int64), validate=False)
        for step in self.word_steps:
            words = strings.regroup(words, step(words.values))
        return words


def _longest_first(first: tf.Tensor, second: tf.Tensor, room: int) -> tf.Tensor:
    """Returns how many tokens each text may keep: those of all first texts, then those of all second."""
    shorter = tf.minimum(tf.minimum(first, second), room // 2)
    first_is_longer = first > second
    allowed = tf.where(first_is_longer, room - shorter, shorter)
    return tf.concat([allowed, room - allowed], 0)
