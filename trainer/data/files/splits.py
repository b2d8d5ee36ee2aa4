"""Which split each file of a folder belongs to, by the names that the datasets library also goes by."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath, PurePosixPath
from typing import NamedTuple

from trainer.data import column_names
from trainer.data.files.streams import extension, has_table_extension
from trainer.errors import UserError

SEPARATOR = "::"  # As in "data::test".
ALL = "all"

_KEYWORDS = {
    "train": "train training",
    "validation": "validation valid val dev development testa",
    "eval": "eval evaluation",
    "test": "test testing testb holdout heldout",
    "predict": "predict",
}
_KIND_OF_WORD = {word: kind for kind, words in _KEYWORDS.items() for word in words.split()}
_KINDS_FOR_ROLE = {
    "train": ("train",),
    "eval": ("validation", "eval", "test"),
    "predict": ("predict", "test", "eval", "validation"),
    "corpus": ("corpus",),
}
_PLAIN_WORDS = {"of", "gz", "txt", "data", "set", "split"}  # They say nothing about what a file holds.
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_SPLIT_KEYS = ("split", "set", "subset")  # In a partitioned table, `label=test` names no split.
_DOCUMENT = re.compile(r"(?i)(readme|licen[cs]e|citation|changelog)(\.\w+)?|dataset_infos?\.json")


class _Name(NamedTuple):
    """The name of a file or folder, taken apart."""

    kind: str | None  # "validation" for "imdb_dev.csv"
    rest: tuple[str, ...]  # ("imdb",) for that name


@functools.lru_cache(maxsize=1 << 16)
def _parse_name(name: str) -> _Name:
    key, equals, value = name.partition("=")
    if equals:
        name = value if key.lower() in _SPLIT_KEYS else ""
    words = re.findall(r"[^\W\d_]+", column_names.key(name))
    if has_table_extension(PurePosixPath(name)):
        words = [word for word in words if f".{word}" != extension(PurePosixPath(name))]
    kinds = {word: _KIND_OF_WORD.get(re.sub("(set|data)$", "", word)) for word in words}
    found = set(filter(None, kinds.values()))
    rest = tuple(word for word in words if not kinds[word] and word not in _PLAIN_WORDS)
    return _Name(found.pop() if len(found) == 1 else None, rest)


def choose_split(available: Collection[str], role: str) -> str | None:
    """The split for training, evaluating or predicting. None unless exactly one fits best."""
    for kind in _KINDS_FOR_ROLE[role]:
        if kind in available:
            return kind
        fitting = [name for name in available if _parse_name(name).kind == kind]
        if fitting:
            plain = [name for name in fitting if not _parse_name(name).rest] or fitting
            return plain[0] if len(plain) == 1 else None
    return next(iter(available)) if role == "predict" and len(available) == 1 else None


class Member(NamedTuple):
    """A file, and the step of its path that names its split."""

    file: PurePosixPath
    step: int
    name: _Name

    @property
    def split(self) -> str | None:
        """Shards spell their split out, so `train_sft` and `train_gen` are two."""
        shard = _SHARD.fullmatch(self.file.name)
        return shard[1] if shard and self.step == len(self.file.parts) - 1 else self.name.kind


def _find_member(file: PurePosixPath) -> Member:
    *folders, own = [Member(file, step, _parse_name(name)) for step, name in enumerate(file.parts)]
    named = [folder for folder in folders if folder.name.kind]
    if not named:
        return own
    folder = next((each for each in named if not each.name.rest), named[0])
    # The table training_data/test.csv is for testing, but train/pos/test.txt is a text like any other.
    is_whole_split = has_table_extension(file) or (not own.name.rest and folder is folders[-1])
    overrules = folder.name.kind == "train" and own.name.kind not in (None, "train") and is_whole_split
    return own if overrules else folder


def is_document(file: PurePath) -> bool:
    """Whether it describes a data set, as its card and its licence do."""
    return _DOCUMENT.fullmatch(file.name) is not None


@dataclass(frozen=True)
class Splits:
    members: dict[str, list[Member]]  # By split. Empty for a folder that has none.
    unassigned: list[PurePosixPath]  # Files that look like the splits' own, but are in none.

    @property
    def is_clear(self) -> bool:
        """Whether the folder is clearly divided into splits.

        A few other files, such as Kaggle's sample_submission.csv, do not matter if there are several splits.
        """
        count = sum(map(len, self.members.values()))
        return not self.unassigned or (len(self.members) > 1 and len(self.unassigned) < count)

    def refusal(self, folder: str, problem: str = "") -> UserError:
        listed = ", ".join(self.members)
        unassigned = f", and files in no split, such as {self.unassigned[0]}" if self.unassigned else ""
        one = f"{folder}{SEPARATOR}{next(iter(self.members))}"
        return UserError(
            f"{folder} holds the splits {listed}{unassigned}. {problem}Name the one to use, as in "
            f'"{one}", or write "{folder}{SEPARATOR}{ALL}" to read every file.'
        )


def _are_words_of_titles(members: list[Member], unassigned: list[Member]) -> bool:
    """Whether the keywords are there by chance, as in blood_test.txt, or in a class called train."""
    if any(has_table_extension(member.file) for member in members):
        return False
    if all(member.name.kind == "train" and len(member.file.parts) > 1 for member in members):
        return all(len(member.file.parts) > 1 for member in unassigned)
    kinds_by_rest: dict[tuple[str, ...], set[str | None]] = {}
    for each in (*members, *unassigned):
        kinds_by_rest.setdefault(each.name.rest, set()).add(each.name.kind)
    return all(member.name.rest and len(kinds_by_rest[member.name.rest]) == 1 for member in members)


def find_splits(folder: str, files: list[PurePosixPath]) -> Splits:
    found = [_find_member(file) for file in files if not is_document(file)]
    kinds = {member.name.kind for member in found} - {None}
    # If the user named a folder such as test/, all of its files are that split.
    own_name = _parse_name(PurePosixPath(folder).name)
    if not kinds or (len(kinds) == 1 and own_name.kind and not own_name.rest and all(x.split for x in found)):
        return Splits({}, [])
    members = [member for member in found if member.split]
    extensions = {extension(member.file) for member in members}
    unassigned = [member for member in found if not member.split and extension(member.file) in extensions]
    if unassigned and _are_words_of_titles(members, unassigned):
        return Splits({}, [])
    by_split: dict[str, list[Member]] = {}
    for member in members:
        by_split.setdefault(str(member.split), []).append(member)
    return Splits(by_split, [member.file for member in unassigned])


def check_one_format(folder: str, members: list[Member]) -> None:
    """Refuses files that differ only in extension.

    train.csv beside train.json would repeat every row, and train.de beside train.en holds the targets.
    """
    by_stem: dict[PurePosixPath, PurePosixPath] = {}
    for member in members:
        file = member.file
        unpacked = file.with_suffix("") if file.suffix == ".gz" else file
        is_numbered = unpacked.suffix[1:2].isdigit()
        twin = file if is_numbered else by_stem.setdefault(unpacked.with_suffix(""), file)
        if twin != file and member.step == len(file.parts) - 1:
            raise UserError(f"{folder} holds both {twin} and {file}. Name the file to use, or a pattern.")
