"""A folder for each class, with a text in each file."""

from collections import Counter
from collections.abc import Iterator

from trainer.config import Data
from trainer.data import limits
from trainer.data.files.sources import Source
from trainer.data.files.splits import is_document
from trainer.data.files.streams import detect_format, extension, has_table_extension
from trainer.data.readers.part import LocatedCells, Part
from trainer.data.readers.text import TextFile
from trainer.errors import UserError


def _is_table(source: Source) -> bool:
    return has_table_extension(source.file) or detect_format(source.file) != "text"


def _is_unsorted_text(source: Source) -> bool:
    """A text beside the class folders has no label, but can be predicted."""
    return extension(source.file) == ".txt" and not is_document(source.file)


def are_class_folders(sources: list[Source]) -> bool:
    """Tables are shards instead, if they share one folder or are the partitions of one table."""
    nested = [source for source in sources if source.folders]
    if not nested:
        return False
    share_a_folder = len({source.folders for source in sources}) == 1
    are_partitions = all(set(source.folders) <= set(source.partitions) for source in nested)
    return not ((share_a_folder or are_partitions) and all(map(_is_table, nested)))


class ClassFolders(Part):
    def __init__(self, name: str, sources: list[Source], data: Data) -> None:
        self.name = name
        self.columns = ["text", "label"]
        self.description = (
            f"a folder for each of {len({source.folders for source in sources} - {()})} classes"
        )
        self._sources = sources
        self._data = data

    def rows(self, skipped: Counter[str], keep_all: bool) -> Iterator[LocatedCells]:
        for source in self._sources:
            where = "/".join([self.name, *source.folders, source.file.name])
            if not source.folders and not (keep_all and _is_unsorted_text(source)):
                skipped["files outside the class folders"] += 1
                continue
            if len(source.folders) > 1 or _is_table(source):
                remedy = "Name the folder that holds the classes, or name tables with a pattern."
                raise UserError(f"{where} is not a plain text directly inside a class's folder. {remedy}")
            text = TextFile(source.file, self._data, where).start(limits.RECORD_CHARACTERS + 1)
            if len(text) > limits.RECORD_CHARACTERS:
                raise limits.too_long(where)
            if text.strip():
                yield [text.rstrip("\n"), next(iter(source.folders), None)], where
            elif keep_all:
                yield None, where
            else:
                skipped["empty files"] += 1
