"""Where each token lies in its text, as TensorFlow ops.

The graph's tokenizer keeps no alignment, but its tokens cover the whole normalised text apart from spaces.
So each character and each token is measured in normalised bytes, and their cumulative sums are matched.
"""

import json
from typing import Any

import tensorflow as tf

from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.bpe import ByteFallbackBPE
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.serving.tokenizer.normalizers import flatten_sequence, members
from trainer.serving.tokenizer.subwords import Unigram

_JOINING = r"\p{GCB=Extend}\p{GCB=ZWJ}\p{GCB=SpacingMark}\p{GCB=V}\p{GCB=T}"


class Offsets(tf.Module):
    def __init__(self, tokenizer: GraphTokenizer, backend: Any) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        spec = json.loads(backend.to_str())
        model = spec["model"]
        if isinstance(tokenizer.subwords, ByteFallbackBPE):
            raise strings.unsupported("byte fallback, where each token's place in the text is needed,")
        is_unigram = model["type"] == "Unigram"
        self.spaces = "[ ▁]" if is_unigram else " "
        # A cluster is a run of characters that the normalizer may treat as one unit.
        patterns = [each.get("pattern", {}) for each in flatten_sequence(spec["normalizer"], "normalizers")]
        wholes = [strings.literal(each["String"]) for each in patterns if each.get("String", "").strip()]
        self.cluster = "|".join([*wholes, f"(?s:.)[{strings.ranges(members(_JOINING))}]*"])
        self.replaced = "|".join(wholes)
        self.adds_first_space = is_unigram
        self.lone_space_is_added = is_unigram and "WhitespaceSplit" in json.dumps(spec["pre_tokenizer"])

        sizes = [0] * (max(backend.get_vocab().values()) + 1)
        for token, index in backend.get_vocab().items():
            if model["type"] == "BPE":  # Each letter of a byte-level vocabulary stands for one byte.
                sizes[index] = len(token.replace("Ġ", ""))
            elif is_unigram:
                sizes[index] = len(token.replace("▁", "").encode())
            else:
                sizes[index] = len(token.removeprefix(model["continuing_subword_prefix"]).encode())
        for index, token in backend.get_added_tokens_decoder().items():
            sizes[index] = len(token.content.replace(" ", "").encode())
        self.sizes = tf.constant(sizes, tf.int32)

    def _size(self, texts: tf.Tensor) -> tf.Tensor:
        return tf.strings.length(tf.strings.regex_replace(texts, self.spaces, ""))

    def _sizes_within(self, words: tf.Tensor) -> tf.RaggedTensor:
        """Returns the sizes of each word's tokens. An unknown token's size is worked out from the word."""
        subwords = self.tokenizer.subwords
        if isinstance(subwords, Unigram):
            letters = strings.characters(words)
            _, ends_a_token = subwords.split(letters)
            totals = strings.keep(letters.with_values(tf.cumsum(self._size(letters.values))), ends_a_token)
            return totals.with_values(totals.values - tf.pad(totals.values, [[1, 0]])[:-1])
        ids = subwords(words)
        sizes = ids.with_values(tf.gather(self.sizes, ids.values))
        rest = tf.gather(self._size(words) - strings.row_sums(sizes), ids.value_rowids())
        return sizes.with_values(sizes.values + tf.where(strings.positions_from_end(ids) == 0, rest, 0))

    def _token_sizes(self, texts: tf.Tensor) -> tf.RaggedTensor:
        def as_negative(words: tf.Tensor) -> tf.RaggedTensor:
            return -1 - self._sizes_within(words)  # Negative, to tell them from the ids of added tokens.

        mixed = self.tokenizer.encode(texts, as_negative)
        added = tf.gather(self.sizes, tf.maximum(mixed.values, 0))
        return mixed.with_values(tf.where(mixed.values < 0, -1 - mixed.values, added))

    def _normalised_size(self, texts: tf.Tensor) -> tf.Tensor:
        distinct, index = tf.unique(texts)
        words = self.tokenizer.words(self.tokenizer.normalized(distinct))
        return tf.gather(strings.row_sums(words.with_values(self._size(words.values))), index)

    def _character_sizes(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """As in the library, a merged cluster's size goes to its letter, or to a replaced string's end."""
        clusters = strings.cut(texts, self.cluster, rb"\0" + strings.MARK)
        letters = strings.characters(clusters.values)
        alone = letters.with_values(self._normalised_size(letters.values))
        cluster_sizes = self._normalised_size(clusters.values)
        row_ids = letters.value_rowids()
        is_replaced = tf.gather(tf.strings.regex_full_match(clusters.values, self.replaced), row_ids)
        positions = tf.where(is_replaced, strings.positions_from_end(letters), strings.positions(letters))
        merged = tf.where(positions == 0, tf.gather(cluster_sizes, row_ids), 0)
        sizes = tf.where(tf.gather(cluster_sizes == strings.row_sums(alone), row_ids), alone.values, merged)
        return strings.regroup(clusters, letters.with_values(sizes))

    def __call__(self, texts: tf.Tensor) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Each token's first character, and the one after its last. Spaces round it may be left out."""
        tokens = self._token_sizes(texts)
        characters = self._character_sizes(texts)
        rows = tokens.value_rowids()
        # Counted from each text's own start, so that a mismatch in one text cannot shift the next.
        surplus = strings.row_sums(characters) - strings.row_sums(tokens)
        shift = tf.gather(tf.cumsum(surplus, exclusive=True), rows)
        after = tf.cumsum(tokens.values) + shift
        before = after - tokens.values
        totals = tf.cumsum(characters.values)
        starts = tf.searchsorted(totals, before, "right")
        ends = tf.searchsorted(totals, after, "left") + 1
        # A space that the tokenizer puts before a word stands for that word's first character.
        is_added = ((strings.positions(tokens) == 0) & self.adds_first_space) | self.lone_space_is_added
        ends = tf.where((tokens.values == 0) & is_added, starts + 1, ends)
        first = tf.cast(tf.gather(characters.row_starts(), rows), tf.int32)
        count = tf.cast(tf.gather(characters.row_lengths(), rows), tf.int32)
        starts, ends = (tf.clip_by_value(each - first, 0, count) for each in (starts, ends))
        return tokens.with_values(starts), tokens.with_values(ends)
