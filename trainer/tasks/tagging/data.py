"""Reads a tagging file's sentences and tags, and splits raw text into words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import regex

from trainer import config
from trainer.data import readers
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.labels.class_names import NO_LABEL, informative_names
from trainer.labels.missing import IGNORE_INDEX, refuse_unless_skipping
from trainer.labels.vocabulary import Labels, rows_of_classes

NO_TAG = ""  # no reader gives an empty tag
_FEWEST_TO_JUDGE = 20

# Each is the inside of a character class. serving.py splits by the same two.
SPACES = r"\s\x1c-\x1f"
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"
_IDEOGRAPHS = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
WORDS_BY_THEMSELVES = _PUNCTUATION + _IDEOGRAPHS
_WORD = regex.compile(f"[{WORDS_BY_THEMSELVES}]|[^{WORDS_BY_THEMSELVES}{SPACES}]+")


@dataclass
class TagScan:
    """What the scan of a file found. The defaults are used when a job is planned without data."""

    counts: dict[str, int] = field(default_factory=dict)
    names: list[str] | None = None  # of a Parquet ClassLabel, in the order of its integers
    a_word_a_row: bool = False


def scan_tags(split: Split, data: config.Data) -> TagScan:
    counts: Counter[str] = Counter()
    names = None
    lengths: Counter[int] = Counter()
    for sentence in read_sentences(split, data):
        counts.update(tag for tag in sentence.tags or () if tag != NO_TAG)
        lengths[len(sentence.words)] += 1
        names = names or sentence.tag_names
    a_word_a_row = lengths[1] >= _FEWEST_TO_JUDGE and max(lengths) == 1
    return TagScan(dict(counts), informative_names(list(names or ())), a_word_a_row)


def read_sentences(split: Split, data: config.Data) -> Iterator[readers.Sentence]:
    """A word that is marked as having no tag gets `NO_TAG`. Blank rows, too, get a prediction."""
    for sentence in readers.read_tagged(split.path, data, keep_blank=split.keeps_blank_rows):
        if not split.read_as or sentence.read_as:
            split.read_as = "; ".join(filter(None, ["sentences of words", sentence.read_as]))
        if not split.labelled:
            yield prepare_to_predict(sentence)
            continue
        if sentence.tags is None:
            raise UserError(f"{sentence.where} has no tags. Add them, or check Data.label_column.")
        tags = _mark_untagged(sentence, sentence.tags, split, data)
        if tags and set(tags) == {NO_TAG}:
            split.remarks["skipped: no label"] += 1
            continue
        split.remarks["with a word that has no tag"] += NO_TAG in tags
        yield sentence._replace(tags=tags)


def prepare_to_predict(sentence: readers.Sentence) -> readers.Sentence:
    """Raw text is split at punctuation too. A sentence that came with tags has its words already."""
    if sentence.text is None or sentence.tags:
        return sentence._replace(tags=None, text=None)
    return sentence._replace(words=split_words(sentence.text), tags=None)


def _mark_untagged(sentence: readers.Sentence, tags: list[str], split: Split, data: config.Data) -> list[str]:
    marks = {IGNORE_INDEX, NO_LABEL} if sentence.tag_names else {IGNORE_INDEX}
    found = marks.intersection(tags)
    if not found:
        return tags
    problem = f"{sentence.where} has the tag {min(found)}, which means that a word has no tag."
    refuse_unless_skipping(problem, data)
    return [NO_TAG if tag in marks else tag for tag in tags]


def rename_tags(found: Iterator[readers.Sentence], labels: Labels) -> Iterator[readers.Sentence]:
    """Matches the names that a Parquet file gives its tags to the model's."""
    renamed = None
    for sentence in found:
        if not sentence.tag_names or not sentence.tags:
            yield sentence
            continue
        if renamed is None:
            rows = rows_of_classes(sentence.tag_names, labels)
            renamed = {name: labels.names[row] for name, row in rows.items()}
        yield sentence._replace(tags=[renamed.get(tag, tag) for tag in sentence.tags])


def split_words(text: str) -> list[str]:
    """Splits as BERT does: at white space, and round each punctuation mark and Chinese character."""
    return _WORD.findall(text)


def locate_words(words: list[str], text: str) -> list[int]:
    """Where each word starts, given that only white space lies between them."""
    starts = []
    end = 0
    for word in words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    return starts
