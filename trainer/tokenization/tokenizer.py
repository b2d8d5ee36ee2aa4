"""Text to token ids, within the model's true limits."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import more_itertools

from trainer import config
from trainer.data.formats.rows import CUT, TextRow
from trainer.data.formats.texts import Text
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.tokenization import long_texts, special_tokens

TRUNCATED = "examples/truncated"  # 1 where a text was cut. Its prediction then has `truncated: true`.
_CHARACTERS_A_BATCH = 2**20


def checked_length(wanted: int | None, limit: int | None, usual: int, parameter: str, model: str) -> int:
    if wanted and limit and wanted > limit:
        raise UserError(f"{parameter} is {wanted}, but {model} takes at most {limit} tokens. Lower it.")
    return wanted or min(usual, limit or usual)


def _parts_of(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _count_characters(text: Text) -> int:
    return sum(map(len, _parts_of(text)))


def _is_long(text: Text) -> bool:
    return any(map(long_texts.is_long, _parts_of(text)))


def _batch_texts(texts: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """The library's working memory grows with the characters that it is given at once."""
    return more_itertools.constrained_batches(
        texts, _CHARACTERS_A_BATCH, max_count=2**14, get_len=_count_characters, strict=False
    )


class Encoder:
    """The Rust tokenizer, called directly: transformers' wrapper costs more than the tokenising."""

    def __init__(self, source: Pretrained, data: config.Data, usual_length: int) -> None:
        self.tokenizer = source.tokenizer
        self.backend = source.tokenizer.backend_tokenizer
        self.spec = source.architecture(HeadRequest("none")).spec
        self.has_segments = self.spec.body.token_types > 1
        limit = self.spec.body.max_length
        usual_length = source.notes.get("max_length", usual_length)  # as it was trained
        self.max_length = checked_length(data.max_length, limit, usual_length, "Data.max_length", source.name)
        self._configured_end = getattr(source.config, "eos_token_id", None)
        self.backend.no_padding()
        if self.max_length <= (specials := self.backend.num_special_tokens_to_add(True)):
            raise UserError(f"Data.max_length must be above {specials}, to leave room beside special tokens.")

    @functools.cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after a single text."""
        (probe,) = self.whole(["a"], special=True)
        own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    @functools.cached_property
    def _templates(self) -> tuple[special_tokens.Template, special_tokens.Template]:
        return special_tokens.read_templates(self.backend)

    @property
    def _keeps_end(self) -> bool:
        return self.tokenizer.truncation_side == "left"

    @functools.cached_property
    def end_id(self) -> int:
        for end in (self.tokenizer.eos_token_id, self.tokenizer.sep_token_id, self._configured_end):
            if end is not None:
                return end[0] if isinstance(end, list) else end
        raise UserError("The model has no end token. Set eos_token in its tokenizer_config.json.")

    def unframed(self, ids: list[int]) -> list[int]:
        """Without the start and end tokens that a text was written with, so that framing doubles none."""
        before, after = self.frame
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        if after and ids[-len(after) :] == after:
            ids = ids[: -len(after)]
        return ids

    def located(self, texts: Sequence[str]) -> list[Any]:
        """Uncut encodings without special tokens. A token's offsets cover all of it, spaces included."""
        processor = self.backend.post_processor
        self.backend.post_processor = None  # RoBERTa's would trim the offsets
        try:
            return self.whole(texts)
        finally:
            self.backend.post_processor = processor

    def whole(self, texts: Sequence[Text], special: bool = False) -> list[Any]:
        """Uncut encodings, with offsets."""
        self.backend.no_truncation()
        encodings = []
        for batch in _batch_texts(texts):
            usual = [text for text in batch if not _is_long(text)]
            encoded = iter(self.backend.encode_batch(usual, add_special_tokens=special))
            encodings += [
                self._encode_long(text, special) if _is_long(text) else next(encoded) for text in batch
            ]
        return encodings

    def _encode_long(self, text: Text, special: bool) -> long_texts.LongEncoding:
        parts = _parts_of(text)
        template = tuple(slot for slot in self._templates[len(parts) - 1] if special or not slot.special)
        return long_texts.LongEncoding(self.backend, parts, template)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Uncut ids, without special tokens."""
        return list(self._read_ids(texts))

    def _read_ids(self, texts: Sequence[str], enough: int | None = None) -> Iterator[list[int]]:
        """Of a very long text that will lose its end, no more is read than gives `enough` tokens."""
        self.backend.no_truncation()
        enough = None if self._keeps_end else enough
        for batch in _batch_texts(texts):
            usual = [text for text in batch if not long_texts.is_long(text)]
            encoded = iter(self.backend.encode_batch_fast(usual, add_special_tokens=False))
            for text in batch:
                if long_texts.is_long(text):
                    yield long_texts.read_ids(self.backend, text, enough)
                else:
                    yield next(encoded).ids

    def _read_parts(self, texts: Sequence[Text], max_length: int) -> Iterator[list[list[int]]]:
        """For each text or pair, the ids of its one or two parts, as far as cutting needs them."""
        ids = self._read_ids([part for text in texts for part in _parts_of(text)], max_length + 1)
        for text in texts:
            parts = [next(ids) for _ in _parts_of(text)]
            if len(parts) == 2 and min(map(len, parts)) > max_length and _is_long(text):
                parts = self.ids(text)  # an odd token goes to the longer part, so both must be counted
            yield parts

    def encode_rows(self, records: list[TextRow], split: Split) -> dict[str, Any]:
        """The fields of the rows' texts. Those that are cut are counted, and marked if they are predicted."""
        columns, cut = self.framed([record.text for record in records])
        split.remarks[CUT] += cut
        if split.name != "predict":
            del columns[TRUNCATED]
        return columns

    def framed(self, texts: Sequence[Text], max_length: int | None = None) -> tuple[dict[str, Any], int]:
        """The fields of texts or pairs with their special tokens, and how many were cut."""
        max_length = max_length or self.max_length
        columns: dict[str, list[Any]] = {"tokens/ids": [], "tokens/types": [], TRUNCATED: []}
        for parts in self._read_parts(texts, max_length):
            template = self._templates[len(parts) - 1]
            room = max(1, max_length - sum(slot.special for slot in template))
            is_cut = sum(map(len, parts)) > room
            if is_cut:
                parts = special_tokens.truncate_parts(parts, room, self._keeps_end)
            ids, types = special_tokens.fill_template(template, parts)
            # GPT-2 has no special tokens, so an empty text would have no token to stand for it.
            columns["tokens/ids"].append(ids or [self.end_id])
            columns["tokens/types"].append(types or [0])
            columns[TRUNCATED].append(is_cut)
        if not self.has_segments or isinstance(texts[0], str):
            del columns["tokens/types"]
        return columns, sum(columns[TRUNCATED])

    def frame_written(self, texts: Sequence[str], max_length: int) -> dict[str, Any]:
        """The fields of `framed`, for texts that may be written with their start and end tokens already."""
        before, after = self.frame
        room = max(1, max_length - len(before) - len(after))
        columns: dict[str, list[Any]] = {"tokens/ids": [], TRUNCATED: []}
        for ids in map(self.unframed, self._read_ids(texts, len(before) + room + len(after) + 1)):
            (kept,) = special_tokens.truncate_parts([ids], room, self._keeps_end)
            columns["tokens/ids"].append(before + kept + after or [self.end_id])
            columns[TRUNCATED].append(len(ids) > room)
        return columns

    def framed_once(self, texts: Sequence[str], max_length: int) -> tuple[list[list[int]], int]:
        """The ids of `frame_written`, and how many texts were cut."""
        columns = self.frame_written(texts, max_length)
        return columns["tokens/ids"], sum(columns[TRUNCATED])

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode([int(each) for each in ids if each >= 0], skip_special_tokens=True)
