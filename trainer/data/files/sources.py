"""From a user's path to the local files that hold its data."""

import glob
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path, PurePosixPath
from types import MappingProxyType
from typing import NamedTuple

from trainer import storage
from trainer.data.files import hub, listing, splits
from trainer.data.files.streams import has_table_extension
from trainer.errors import UserError, suggestion

logger = logging.getLogger("trainer")

# While a job runs on data in memory: the file for each of its names.
in_memory_files: ContextVar[Mapping[str, Path]] = ContextVar("in_memory", default=MappingProxyType({}))


class Source(NamedTuple):
    """A file, with what the folders above it say about its rows."""

    file: Path
    folders: tuple[str, ...] = ()  # Those between it and its data set or split. One alone may be a class.
    partitions: tuple[str, ...] = ()  # Those of the form key=value.


def _partitions_among(folders: Sequence[str]) -> tuple[str, ...]:
    return tuple(folder for folder in folders if re.match("[^=]+=", folder))


def _parse_path(path: str) -> tuple[str, str | None]:
    """The file, folder or pattern, and the split that is named after it."""
    location = os.path.expanduser(path)
    named = re.fullmatch(rf"(.+){splits.SEPARATOR}([^/]+)", location)
    return (named[1], named[2]) if named and not storage.exists(location) else (location, None)


def split_folder(path: str, role: str) -> str:
    """Of a folder with splits, the path of the one for training, evaluating or predicting. Else the path."""
    try:
        return _choose_split_path(path, role)
    except (UserError, OSError):
        return path  # This mode may have no use for the path. If it has, reading it names the fault.


def _choose_split_path(path: str, role: str) -> str:
    if on_hub := hub.parse(path):
        on_hub = hub.with_split_for(on_hub, role)
        if not on_hub.files:
            return str(on_hub)
        repository, root = hub.fetch_files(on_hub)
        return _choose_split_path(str(on_hub).replace(repository, root, 1), role).replace(root, repository, 1)
    folder = os.path.expanduser(path)
    if path in in_memory_files.get() or not storage.is_folder(folder):
        return path
    if (saved := listing.saved_splits(folder)) is not None:
        chosen = splits.choose_split(saved, role)
        return storage.join(path, chosen) if chosen else path
    found = splits.find_splits(folder, listing.list_folder(folder))
    if not found.members or not found.is_clear:
        return path
    if found.unassigned and role == "train":
        names = ", ".join(map(str, found.unassigned[:10]))
        logger.info("Not read, since they are in no split of %s: %s", path, names)
    # If no split fits, the role's name is used, so that reading the path reports it as missing.
    return f"{path}{splits.SEPARATOR}{splits.choose_split(found.members, role) or role}"


def source_files(path: str) -> list[Path]:
    """The local files behind a file, a glob of shards or a folder, in sorted order."""
    return [source.file for source in list_sources(path)]


def check_not_trained_on(evaluation: str, training: Sequence[str]) -> None:
    """Refuses a training folder or pattern that includes the evaluation files among others.

    Naming exactly the same files for both is taken to be deliberate.
    """
    scored = {file.resolve() for file in source_files(evaluation)}
    for path in training:
        trained = {file.resolve() for file in source_files(path)}
        if scored < trained:
            raise UserError(
                f"{path} includes {min(scored).name}, which Data.eval names, so it would be trained on. "
                "Name the training files alone in Data.train, or unset Data.eval to train on all of them."
            )


def list_sources(path: str) -> list[Source]:
    sources = _find_sources(path)
    for file, _, _ in sources:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Data is read more than once: save it to a file.")
    if not any(source.file.stat().st_size for source in sources):
        problem = "is empty" if sources else "holds no files of data"
        raise UserError(f"{path} {problem}. Save or export the data again.")
    return sources


def _find_sources(path: str) -> list[Source]:
    """A path that exists is taken literally, even if it contains wildcards."""
    if path in in_memory_files.get():
        return [Source(in_memory_files.get()[path])]
    if re.fullmatch(r'data\[".+"\]', path):
        raise UserError(f"{path} stands for data in memory. Pass that to trainer.run again, or name a file.")
    if on_hub := hub.parse(path):
        return _sources_on_hub(hub.pin(on_hub))
    location, split = _parse_path(path)
    if storage.is_folder(location):
        return _sources_in_folder(location, split)
    if split is not None:
        hint = f' On the Hugging Face hub, it is "{hub.PREFIX}{path}".' * _looks_like_hub_id(location)
        raise UserError(f"{path} names a split, but {location} is no folder. Check the path.{hint}")
    if storage.exists(location):
        return [Source(storage.local_copy(location))]
    if glob.has_magic(location):
        return _sources_of_pattern(location)
    hint = suggestion(Path(location).name, glob.glob("*", root_dir=Path(location).parent))
    hint = hint if hint.startswith("Did") else "Check the path."
    if _looks_like_hub_id(location):
        hint += f' For a data set on the Hugging Face hub, write "{hub.PREFIX}{path}".'
    raise UserError(f"{path} does not exist. {hint}")


def _sources_on_hub(path: hub.HubPath) -> list[Source]:
    if not path.files:
        return list(map(Source, hub.fetch_split(path)))
    repository, root = hub.fetch_files(path)
    try:
        return _find_sources(str(path).replace(repository, root, 1))
    except UserError as error:
        raise UserError(str(error).replace(root, repository)) from error


def _looks_like_hub_id(path: str) -> bool:
    is_file = has_table_extension(PurePosixPath(path)) or path.endswith(".txt")
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) is not None and not is_file


def _sources_of_pattern(pattern: str) -> list[Source]:
    """The user has chosen these files, so they are shards, whatever their names say."""
    matches = listing.list_matches(pattern)
    if not matches:
        raise UserError(f"No file matches {pattern}. Check the pattern.")
    root = listing.fixed_folder(pattern)
    sources = []
    for match in matches:
        is_folder = not storage.is_remote(match) and os.path.isdir(match)
        files = [storage.join(match, str(x)) for x in listing.list_folder(match)] if is_folder else [match]
        for file in files:
            folders = file.removeprefix(root).split("/")[:-1]
            sources.append(Source(storage.local_copy(file), (), _partitions_among(folders)))
    return sources


def _sources_in_folder(folder: str, split: str | None) -> list[Source]:
    if split is not None and split in (listing.saved_splits(folder) or ()):
        return _sources_in_folder(storage.join(folder, split), None)
    files = listing.list_folder(folder)
    found = splits.Splits({}, []) if split == splits.ALL else splits.find_splits(folder, files)
    if split in found.members:
        return _sources_of_split(folder, found.members[str(split)])
    if split not in (None, splits.ALL):
        if not found.members:
            raise UserError(f'{folder} has no split "{split}", nor any other. Name the folder alone.')
        raise found.refusal(folder, f'There is no "{split}" among them. ')
    if len(found.members) > 1 or not found.is_clear:
        raise found.refusal(folder)
    # Among text files a README may be an example, but among tables it is only documentation.
    rest = [file for file in files if not splits.is_document(file)]
    if split is None and rest and all(map(has_table_extension, rest)):
        files = rest
    return _local_sources(folder, {file: file.parts[:-1] for file in files})


def _sources_of_split(folder: str, members: list[splits.Member]) -> list[Source]:
    splits.check_one_format(folder, members)
    # Folders above the split tell its files apart only in a layout such as pos/train/ and neg/train/.
    differ_above = len({member.file.parts[: member.step] for member in members}) > 1
    folders = {}
    for file, step, _ in members:
        above = file.parts[:step]
        folders[file] = (above if differ_above else _partitions_among(above)) + file.parts[step + 1 : -1]
    return _local_sources(folder, folders)


def _local_sources(folder: str, folders: dict[PurePosixPath, tuple[str, ...]]) -> list[Source]:
    if not folders:
        return []
    root = storage.local_copy(folder, only=set(map(str, folders)))
    # A folder such as data/, which holds all the others, says nothing about any file.
    shared = len(os.path.commonprefix([steps[:-1] for steps in folders.values() if steps]))
    return [Source(root / file, steps[shared:], _partitions_among(steps)) for file, steps in folders.items()]
