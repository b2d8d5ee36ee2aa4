"""Token ids to text as TensorFlow ops, as a Hugging Face tokenizer's `decode` does it."""

import json
from typing import Any

import tensorflow as tf

from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.bpe import fallback_token, spelled_bytes
from trainer.serving.tokenizer.normalizers import flatten_sequence

# The spaces that transformers' clean_up_tokenization_spaces removes, in its order.
_CLEANED_UP_SPACES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_FALLBACK_BYTES = {fallback_token(byte): bytes([byte]) for byte in range(256)}


def _as_bytes(tokens: list[str]) -> list[bytes]:
    # An added token is stored as it is written.
    return [spelled or token.encode() for spelled, token in zip(spelled_bytes(tokens), tokens, strict=True)]


def _has_byte_fallback(backend: Any) -> bool:
    """Whether the decoder is Gemma's, which replaces its sign for a space and then joins the bytes."""
    steps = flatten_sequence(json.loads(backend.to_str())["decoder"], "decoders")
    return [step["type"] for step in steps] == ["Replace", "ByteFallback", "Fuse"]


def _replace_broken_runs(pieces: tf.RaggedTensor, is_byte: tf.Tensor) -> tf.RaggedTensor:
    """If a run of byte tokens is not valid UTF-8 as a whole, each of them becomes U+FFFD."""
    continues = is_byte & tf.roll(is_byte, 1, 0) & (strings.positions(pieces) > 0)
    runs = tf.cumsum(tf.cast(~continues, tf.int32)) - 1
    joined = tf.strings.unsorted_segment_join(pieces.values, runs, tf.size(runs))
    is_valid = tf.gather(strings.valid(joined) == joined, runs)
    return pieces.with_values(tf.where(is_valid, pieces.values, "\ufffd"))


def _decode_tokens(backend: Any, tokens: list[str]) -> tuple[list[Any], list[Any]]:
    """Returns each token's text at the start of a sequence, and its text after another token."""
    decoder = backend.decoder
    if decoder is None:
        return tokens, [f" {token}" for token in tokens]
    kind = json.loads(backend.to_str())["decoder"]["type"]
    if kind == "ByteLevel":
        return _as_bytes(tokens), _as_bytes(tokens)
    if _has_byte_fallback(backend):
        texts = [_FALLBACK_BYTES.get(token) or decoder.decode([token]).encode() for token in tokens]
        return texts, texts
    if kind not in ("WordPiece", "Metaspace"):
        raise strings.unsupported(f"{kind} decoder")
    first = [decoder.decode([token]) for token in tokens]
    return first, [decoder.decode(["a", token])[1:] for token in tokens]


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """Tests whether decoding removes spaces before punctuation, since that depends on the release."""
    ids = tokenizer.encode("a ' a . a", add_special_tokens=False)
    return tokenizer.decode(ids) != tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)


class Detokenizer(tf.Module):
    def __init__(self, tokenizer: Any, skips_special: bool) -> None:
        super().__init__()
        backend = tokenizer.backend_tokenizer
        # The last entry stands for ids beyond the tokenizer's, which a padded table can give.
        self.beyond = max(backend.get_vocab().values()) + 1
        tokens = [backend.id_to_token(each) for each in range(self.beyond + 1)]
        added = backend.get_added_tokens_decoder()
        skipped = {each for each, token in added.items() if token.special and skips_special}
        is_written = [token is not None and each not in skipped for each, token in enumerate(tokens)]
        self.is_written = tf.constant(is_written)
        self.first, self.later = map(tf.constant, _decode_tokens(backend, [token or "" for token in tokens]))
        is_byte = [token in _FALLBACK_BYTES for token in tokens]
        self.is_byte = tf.constant(is_byte) if _has_byte_fallback(backend) else None
        self.gaps = _CLEANED_UP_SPACES if _cleans_up_spaces(tokenizer) else ()

    def __call__(self, ids: tf.RaggedTensor) -> tf.Tensor:
        ids = ids.with_values(tf.minimum(ids.values, self.beyond))
        ids = strings.keep(ids, tf.gather(self.is_written, ids.values))
        is_first = strings.positions(ids) == 0
        spelled = tf.where(is_first, tf.gather(self.first, ids.values), tf.gather(self.later, ids.values))
        pieces = ids.with_values(spelled)
        if self.is_byte is not None:
            pieces = _replace_broken_runs(pieces, tf.gather(self.is_byte, ids.values))
        texts = strings.valid(strings.join(pieces))  # bytes may end within a character
        for gap in self.gaps:
            texts = tf.strings.regex_replace(texts, strings.literal(gap), gap.strip())
        return texts
