"""Data sets on the Hugging Face hub, which the datasets library finds and fetches.

A path is hf://datasets/OWNER/NAME[@REVISION][:SUBSET][::SPLIT], or names files after the revision.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from trainer.config import Data
from trainer.data.files import splits
from trainer.errors import TrainerError, UserError

Result = TypeVar("Result")

PREFIX = "hf://datasets/"
_PATH = re.compile(
    rf"{PREFIX}(?P<name>[\w.-]+/[\w.-]+)(@(?P<revision>[^:/]+))?"
    r"(/(?P<files>.+?)|:(?P<subset>[^:/]+))?/?(::(?P<split>[^/]+))?"
)
_PATH_SETTINGS = ("train", "eval", "predict", "corpus", "train_target", "eval_target")
# pandas would otherwise take the texts "None" and "NA" for missing values.
_CSV_OPTIONS = {"keep_default_na": False, "na_values": [""]}


@dataclasses.dataclass(frozen=True)
class HubPath:
    name: str
    revision: str | None = None
    files: str | None = None  # a file, a folder or a pattern within the repository
    subset: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        revision = self.revision and quote(self.revision, safe="")
        parts = {"@": revision, "/": self.files, ":": self.subset, splits.SEPARATOR: self.split}
        return PREFIX + self.name + "".join(mark + part for mark, part in parts.items() if part)

    @property
    def commit_key(self) -> str:
        """Under which a run records the commit that this revision was."""
        return str(HubPath(self.name, self.revision))


def parse(path: str) -> HubPath | None:
    if not path.startswith("hf://"):
        return None
    if not (match := _PATH.fullmatch(path)):
        raise UserError(f'{path} is no data set on the hub. Write it as "{PREFIX}OWNER/NAME".')
    return HubPath(**match.groupdict() | {"revision": match["revision"] and unquote(match["revision"])})


def replace_paths(data: Data, change: Callable[[HubPath], HubPath]) -> Data:
    """Applies `change` to each hub path, after giving it Data.subset and Data.revision if it names none."""

    def rewrite(text: str) -> str:
        if not (path := parse(text)):
            return text
        subset = None if path.files else path.subset or data.subset
        return str(change(dataclasses.replace(path, revision=path.revision or data.revision, subset=subset)))

    names = [
        name for name in _PATH_SETTINGS if getattr(data, name) and not (name == "train" and data.mixture)
    ]
    paths: dict[str, Any] = {name: rewrite(getattr(data, name)) for name in names}
    if data.mixture:
        paths["mixture"] = {rewrite(path): weight for path, weight in data.mixture.items()}
    return dataclasses.replace(data, **paths)


def _ask(request: Callable[[], Result], path: HubPath) -> Result:
    from trainer.storage.hub_requests import ask_hub, first_line  # slow to import

    try:
        return ask_hub(request, path.name)
    except TrainerError:
        raise
    except Exception as error:  # The hub's errors share no base class with those of datasets.
        raise UserError(
            f"{path} could not be fetched from the Hugging Face hub ({first_line(error)}). "
            "Check its name, Data.revision, the network and, if it is private, HF_TOKEN."
        ) from error


def find_commit(path: HubPath) -> str:
    if path.revision and re.fullmatch("[0-9a-f]{40}", path.revision):
        return path.revision
    import huggingface_hub

    return str(
        _ask(lambda: huggingface_hub.HfApi().dataset_info(path.name, revision=path.revision).sha, path)
    )


def pin(path: HubPath) -> HubPath:
    return dataclasses.replace(path, revision=find_commit(path))


@contextlib.contextmanager
def _without_download_counts() -> Iterator[None]:
    """datasets would report each load to a host that is not the hub."""
    from datasets import config

    counts = config.HF_UPDATE_DOWNLOAD_COUNTS
    config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS = counts


def _refuse_script(path: HubPath) -> None:
    """datasets has fetched any script by now, and refused to run it."""
    from huggingface_hub import try_to_load_from_cache

    script = f"{path.name.partition('/')[2]}.py"
    if isinstance(
        try_to_load_from_cache(path.name, script, revision=path.revision, repo_type="dataset"), str
    ):
        raise UserError(
            f"{path} is built by a script, which is never run. If the hub has converted it, set "
            'Data.revision="refs/convert/parquet".'
        )


def _load_builder(path: HubPath) -> Any:
    import datasets

    # With the prefix, a local folder of the same name is not taken for the data set.
    load = functools.partial(
        datasets.load_dataset_builder, PREFIX + path.name, path.subset, revision=path.revision
    )
    try:
        with _without_download_counts():
            builder = load()
            builder = load(**_CSV_OPTIONS) if builder.name == "csv" else builder
        if builder.hash != path.revision:  # After any failure, datasets takes whichever commit it has cached.
            raise ConnectionError("the hub cannot be reached, and this commit is not in the cache")
    except Exception as error:
        _refuse_script(path)
        if not re.search("Config name is missing|BuilderConfig", str(error)):
            raise
        choices = " ".join(str(error).splitlines()[:2])
        raise UserError(f"{path} needs one of its subsets in Data.subset. {choices}") from error
    return builder


@functools.cache
def _builder_of(path: HubPath) -> Any:
    """`path` has a commit and no split."""
    return _ask(functools.partial(_load_builder, path), path)


def _list_splits(path: HubPath) -> list[str]:
    builder = _builder_of(dataclasses.replace(path, split=None))
    return list(map(str, builder.config.data_files or builder.info.splits))


def with_split_for(path: HubPath, role: str) -> HubPath:
    """Pins the commit, and chooses the split. If none fits, the role stands in, and reading refuses it."""
    path = pin(path)
    if path.split or path.files:
        return path
    available = _list_splits(path)
    only = available[0] if role == "corpus" and len(available) == 1 else None
    return dataclasses.replace(path, split=only or splits.choose_split(available, role) or role)


@functools.cache
def _prepare_split(path: HubPath) -> list[Path]:
    available = _list_splits(path)
    wanted = (
        available if path.split == splits.ALL or (not path.split and len(available) == 1) else [path.split]
    )
    if not set(wanted) <= set(available):
        one = dataclasses.replace(path, revision=None, split=available[0])
        share = " To evaluate on a part of the training data, set Data.eval_share." * (path.split == "eval")
        raise UserError(
            f"{PREFIX}{path.name} has the splits {', '.join(available)}. Name the one to use, as in "
            f'"{one}".{share}'
        )
    builder = _builder_of(dataclasses.replace(path, split=None))
    if builder.name == "csv" and not (builder.info.features or builder.config.column_names):
        from datasets import DownloadManager

        # The card gives no types, and those that pandas guesses would turn the label "01" into 1.
        files = [str(file) for split in wanted for file in builder.config.data_files[split]]
        return list(map(Path, _ask(lambda: DownloadManager().download(files), path)))
    _ask(builder.download_and_prepare, path)
    return [Path(file["filename"]) for split in wanted for file in builder.as_dataset(split).cache_files]


def fetch_split(path: HubPath) -> list[Path]:
    """The files of a split. Those in the Arrow format hold its class names too."""
    return _prepare_split(pin(path))


@functools.cache
def _download_files(path: HubPath) -> str:
    import huggingface_hub

    patterns = [str(path.files), f"{path.files}/*"]
    options: dict[str, Any] = {"repo_type": "dataset", "revision": path.revision, "allow_patterns": patterns}
    return _ask(lambda: huggingface_hub.snapshot_download(path.name, **options), path)


def fetch_files(path: HubPath) -> tuple[str, str]:
    """Returns a repository's own path, and the local folder that has the files which `path` names in it."""
    path = pin(path)
    return str(HubPath(path.name, path.revision)), _download_files(dataclasses.replace(path, split=None))
