"""A task's tokenizer, which keeps texts within the model's maximum length."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import more_itertools
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from trainer import config
from trainer.data.formats.rows import CUT, TextRow
from trainer.data.formats.texts import Text
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.tokenization import long_texts, special_tokens

TRUNCATED = "examples/truncated"  # 1 where a text was cut. Its prediction then has `truncated: true`.
_BATCH_CHARACTERS = 2**20


def checked_length(wanted: int | None, limit: int | None, usual: int, parameter: str, model: str) -> int:
    if wanted and limit and wanted > limit:
        raise UserError(f"{parameter} is {wanted}, but {model} takes at most {limit} tokens. Lower it.")
    return wanted or min(usual, limit or usual)


def expect_split_words(source: Pretrained) -> None:
    """Makes a byte-level tokenizer, and its export, add a space before a word, for `is_split_into_words`."""
    source.tokenizer_digest  # noqa: B018  # Cache the digest now, since it must cover the stored tokenizer.
    tokenizer = source.tokenizer
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        backend.pre_tokenizer.add_prefix_space = True
        tokenizer.add_prefix_space = True
        tokenizer.init_kwargs["add_prefix_space"] = True
        return
    if not isinstance(backend.decoder, decoders.ByteLevel):
        return
    if type(tokenizer) is not transformers.PreTrainedTokenizerFast:
        return  # A class such as Qwen's rebuilds its normalizer on loading, and would lose the change.
    probe = backend.encode("a", add_special_tokens=False)
    if not backend.decode(probe.ids).startswith(" "):
        # Llama 3's tokenizer splits by a pattern first, so add_prefix_space would affect every piece.
        earlier = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([*earlier, normalizers.Prepend(" ")])


def _list_parts(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _count_characters(text: Text) -> int:
    return sum(map(len, _list_parts(text)))


def _is_long(text: Text) -> bool:
    return any(map(long_texts.is_long, _list_parts(text)))


def _batch_texts(texts: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Splits texts into batches, since the library's memory use grows with the characters in a call."""
    return more_itertools.constrained_batches(
        texts, _BATCH_CHARACTERS, max_count=2**14, get_len=_count_characters, strict=False
    )


class Tokenizer:
    """Calls the Rust tokenizer directly, as transformers' wrapper takes longer than the tokenising."""

    def __init__(self, source: Pretrained, data: config.Data, usual_length: int) -> None:
        self.tokenizer = source.tokenizer
        self.backend = source.tokenizer.backend_tokenizer
        self.spec = source.architecture(HeadRequest("none")).spec
        self.has_segments = self.spec.body.token_types > 1
        limit = self.spec.body.max_length
        # An export records the length it was trained at.
        usual_length = source.notes.get("max_length", usual_length)
        self.max_length = checked_length(data.max_length, limit, usual_length, "Data.max_length", source.name)
        self._configured_end = getattr(source.config, "eos_token_id", None)
        self.backend.no_padding()
        if self.max_length <= (specials := self.backend.num_special_tokens_to_add(True)):
            raise UserError(f"Data.max_length must be above {specials}, to leave room beside special tokens.")

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The ids of the special tokens that go before a single text, and of those that go after it."""
        (probe,) = self.encode_untruncated(["a"], special=True)
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        if not own:
            raise UserError(
                'The tokenizer gives no token for the text "a", so its files do not fit this kind of model.'
            )
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    @functools.cached_property
    def _templates(self) -> tuple[special_tokens.Template, special_tokens.Template]:
        return special_tokens.read_templates(self.backend)

    @property
    def _truncates_left(self) -> bool:
        return self.tokenizer.truncation_side == "left"

    @functools.cached_property
    def end_id(self) -> int:
        for end in (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id, self._configured_end):
            if end is not None:
                return end[0] if isinstance(end, list) else end
        raise UserError("The model has no end token. Set eos_token in its tokenizer_config.json.")

    def count_start_tokens(self, ids: list[int]) -> int:
        """Returns the number of start tokens if the ids begin with them, and otherwise 0."""
        start = self.frame[0]
        return len(start) if ids[: len(start)] == start else 0

    def strip_special_tokens(self, ids: list[int]) -> list[int]:
        """Removes start and end tokens that the text itself contains, so that they are not added twice."""
        ids = ids[self.count_start_tokens(ids) :]
        after = self.frame[1]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        return ids

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Any]:
        """Encodes without truncation or special tokens. A token's offsets include its spaces."""
        processor = self.backend.post_processor
        self.backend.post_processor = None  # RoBERTa's post-processor would trim spaces off the offsets.
        try:
            return self.encode_untruncated(texts)
        finally:
            self.backend.post_processor = processor

    def encode_untruncated(self, texts: Sequence[Text], special: bool = False) -> list[Any]:
        """Returns the library's `Encoding` of each text or pair. `special` adds the special tokens."""
        self.backend.no_truncation()
        encodings = []
        for batch in _batch_texts(texts):
            usual = [text for text in batch if not _is_long(text)]
            encoded = iter(self.backend.encode_batch(usual, add_special_tokens=special))
            for text in batch:
                encodings.append(self._encode_long(text, special) if _is_long(text) else next(encoded))
        return encodings

    def _encode_long(self, text: Text, special: bool) -> long_texts.LongEncoding:
        parts = _list_parts(text)
        template = tuple(item for item in self._templates[len(parts) - 1] if special or not item.special)
        return long_texts.LongEncoding(self.backend, parts, template)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's ids, without truncation or special tokens."""
        return list(self._read_ids(texts))

    def _read_ids(self, texts: Sequence[str], enough: int | None = None) -> Iterator[list[int]]:
        """Stops reading a very long text after `enough` tokens, unless truncation keeps its end."""
        self.backend.no_truncation()
        enough = None if self._truncates_left else enough
        for batch in _batch_texts(texts):
            usual = [text for text in batch if not long_texts.is_long(text)]
            encoded = iter(self.backend.encode_batch_fast(usual, add_special_tokens=False))
            for text in batch:
                if long_texts.is_long(text):
                    yield long_texts.read_ids(self.backend, text, enough)
                else:
                    yield next(encoded).ids

    def _read_parts(self, texts: Sequence[Text], max_length: int) -> Iterator[list[list[int]]]:
        """Yields the ids of each text, or of both texts of a pair, as far as truncation needs them."""
        ids = self._read_ids([part for text in texts for part in _list_parts(text)], max_length + 1)
        for text in texts:
            parts = [next(ids) for _ in _list_parts(text)]
            if len(parts) == 2 and min(map(len, parts)) > max_length and _is_long(text):
                parts = self.ids(text)  # An odd token goes to the longer text, so count both in full.
            yield parts

    def encode_rows(self, records: list[TextRow], split: Split, once: bool = False) -> dict[str, Any]:
        """Encodes the rows' texts and counts the truncated ones. Predictions also get a flag for that."""
        columns, cut = self.framed([record.text for record in records], once=once)
        split.remarks[CUT] += cut
        if split.name != "predict":
            del columns[TRUNCATED]
        return columns

    def framed(
        self, texts: Sequence[Text], max_length: int | None = None, once: bool = False
    ) -> tuple[dict[str, Any], int]:
        """Encodes texts or pairs with special tokens. Returns the fields and the number truncated.

        With `once`, a single text that spells out its start or end tokens does not get them again.
        """
        max_length = max_length or self.max_length
        columns: dict[str, list[Any]] = {"tokens/ids": [], "tokens/types": [], TRUNCATED: []}
        for parts in self._read_parts(texts, max_length):
            if once and len(parts) == 1:
                parts = [self.strip_special_tokens(parts[0])]
            template = self._templates[len(parts) - 1]
            room = max(1, max_length - sum(item.special for item in template))
            is_cut = sum(map(len, parts)) > room
            if is_cut:
                parts = special_tokens.truncate_parts(parts, room, self._truncates_left)
            ids, types = special_tokens.fill_template(template, parts)
            # GPT-2 has no special tokens, so an empty text would have no token to stand for it.
            columns["tokens/ids"].append(ids or [self.end_id])
            columns["tokens/types"].append(types or [0])
            columns[TRUNCATED].append(is_cut)
        if not self.has_segments or isinstance(texts[0], str):
            del columns["tokens/types"]
        return columns, sum(columns[TRUNCATED])

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(each) for each in ids if each >= 0], skip_special_tokens=True)
