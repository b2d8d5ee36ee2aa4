"""Builds a job's datasets from its files: tokenises, caches, mixes and splits them."""

import contextlib
import functools
import logging
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked

from trainer import storage
from trainer.config.loading import shipped, spelled
from trainer.data import cache, readers, versions
from trainer.data.cache import TokenCache
from trainer.data.dataset import SOURCE, Dataset
from trainer.data.examples import HELD_OUT, RECORDS_A_CHUNK, Examples, stream_of
from trainer.data.formats.columns import check_same_columns
from trainer.data.record_file import RecordFile
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.jobs.held_out import decode_rows, encode_rows, hold_out_examples, hold_out_running_text
from trainer.jobs.task_code import code_digest
from trainer.storage import checksums
from trainer.storage.scratch import scratch_folder
from trainer.tasks.base import Task
from trainer.tasks.encoding import check_vocabulary, encode_records, text_digests, token_texts
from trainer.tasks.parts import Setup, WholeFile, get_part

logger = logging.getLogger("trainer")

_PATH_SETTINGS = (
    "train",
    "eval",
    "predict",
    "train_target",
    "eval_target",
    "mixture",
    "corpus",
    "subset",
    "revision",
)
_NOT_ABOUT_ENCODING = (*_PATH_SETTINGS, "eval_share", "pack")
_RECORD_FIELDS = {"examples/record"}  # blocks of running text have none
_FILL_VALUES = {"tokens/learnt": 1, "tokens/types": 0, HELD_OUT: -1}


class DatasetBuilder:
    def __init__(self, task: Task, cache_root: Path | None = None) -> None:
        self.task = task
        self.setup = get_part(task, Setup)
        self.data = task.config.data
        if self.data.corpus and not self.setup.searches_corpus:
            raise UserError(f"Data.corpus is set, but {task.name} retrieves no documents. Unset it.")
        self._version = functools.cache(versions.Version)  # A file's version is taken once for a job.
        self._code = code_digest(task)
        self.cache_root = cache_root or storage.cache_folder("tokens")
        if self._code is None:
            # Nothing would show that the task has changed, so its cache lasts only as long as this job.
            cleanup = contextlib.ExitStack()
            self.cache_root = cleanup.enter_context(scratch_folder(self.cache_root))
            weakref.finalize(self, cleanup.close)

    def _mixture_splits(self, name: str) -> list[Split]:
        """A split for each source of the mixture. The list is empty if that split is not a mixture."""
        paths = self.data.mixture if name == "train" else None
        return [self.split(name, readers.split_folder(path, name)) for path in paths or ()]

    def split(self, name: str, path: str | None = None) -> Split:
        path = path or self.task.config.required(f"Data.{name}")
        targets = getattr(self.data, f"{name}_target", None)
        if targets and not self.task.reads_target_files:
            raise UserError(f"Data.{name}_target is set, but {self.task.name} generates no text. Unset it.")
        ignores_labels = not self.setup.needs_labels(name)
        return Split(name, shipped(path), targets, schema=self.task.schema, ignores_labels=ignores_labels)

    def _versions(self, *splits: Split) -> list[versions.Version]:
        return [self._version(path) for split in splits for path in (split.path, split.target_path) if path]

    def _fingerprint(self, split: Split) -> str:
        targets = self._version(split.target_path) if split.target_path else None
        return versions.fingerprint(self._version(split.path), targets)

    def _cache_key(self, split: Split) -> list[Any]:
        return [
            self._code,
            spelled(self.task.config.run.task),
            self.task.config.own_statements if self.task.config.own_bindings else None,
            [
                split.name,
                split.labelled,
                split.is_corpus,
                Path(split.path).suffixes,
                self._fingerprint(split),
            ],
            [version.layout for version in self._versions(split)],
            {name: value for name, value in vars(self.data).items() if name not in _NOT_ABOUT_ENCODING},
            self.task.config.parameters_that("affect_encoding"),
        ]

    def _recorded_columns(self, split: Split) -> dict[str, Any] | None:
        """A resumed run reads the columns that it began with, which a new run might not choose."""
        return split.schema.columns if split.name == "train" else None

    def scan(self, name: str) -> Any:
        if sources := self._mixture_splits(name):
            return self.setup.merge_scans({split.path: self._scan(split) for split in sources})
        return self._scan(self.split(name))

    def _scan(self, split: Split) -> Any:
        def build(_: Path) -> Any:
            with versions.unchanged(self._versions(split)):
                return self.setup.scan(split)

        key = ["scan", self._cache_key(split), self._recorded_columns(split)]
        _, scan = cache.cached(self.cache_root, key, build)
        return scan

    def _encode(self, split: Split) -> Iterator[Examples]:
        task = self.task
        for chunk in task.encode_file(split) if isinstance(task, WholeFile) else encode_records(task, split):
            check_vocabulary(task, chunk, split)
            if "examples/digest" not in chunk.fields:
                chunk = chunk.updated({"examples/digest": text_digests(token_texts(chunk))})
            yield chunk

    def _encode_with_held_out(self, split: Split, held: np.ndarray) -> Iterator[Examples]:
        """The blocks of the rows to train on, and then those of the rows that are held out."""
        evaluation = replace(split, remarks=Counter(), selected=held)
        split.selected = ~held
        for side, is_held in ((split, 0), (evaluation, 1)):
            if side.selected is not None and side.selected.any():
                for chunk in self._encode(side):
                    yield chunk.updated({HELD_OUT: np.full(len(chunk), is_held)})
        split.rows = len(held)
        split.selected = None

    def dataset(self, name: str, path: str | None = None) -> Dataset:
        """`path` stands in for the one in the settings."""
        if sources := self._mixture_splits(name):
            return self._join_mixture([self._tokenize(split) for split in sources])
        dataset = self._tokenize(self.split(name, path))
        if name == "train":
            return dataset
        dataset = self._with_records(dataset)
        return self._with_corpus(dataset) if name == "eval" else dataset

    def _with_corpus(self, evaluation: Dataset) -> Dataset:
        if not self.data.corpus:
            return evaluation
        corpus = self._with_records(
            self._tokenize(replace(self.split("eval", self.data.corpus), is_corpus=True))
        )
        fingerprint = checksums.digest([evaluation.fingerprint, corpus.fingerprint])
        return replace(evaluation, corpus=corpus, fingerprint=fingerprint)

    def _join_mixture(self, sources: list[Dataset]) -> Dataset:
        key = ["mixture", [source.examples.folder.name for source in sources]]
        stored = cache.cached(
            self.cache_root, key, lambda folder: cache.write_examples(folder, _concatenate_sources(sources))
        )
        split = replace(self.split("train"), rows=sum(source.split.rows for source in sources))
        fingerprint = checksums.digest([source.fingerprint for source in sources])
        return Dataset(split, TokenCache(*stored), fingerprint, split, sources=tuple(sources))

    def _tokenize(self, split: Split, held: np.ndarray | None = None) -> Dataset:
        task = self.task

        def build(folder: Path) -> dict[str, Any]:
            logger.info("Tokenising %s", split.path)
            with versions.unchanged(self._versions(split)):
                chunks = self._encode(split) if held is None else self._encode_with_held_out(split, held)
                layout = cache.write_examples(folder, chunks)
            if not layout["count"]:
                raise UserError(f"{split.path} holds no examples. Check Data.{split.name}.")
            discovered = ("read_as", "rows", "longest_target", "remarks", "notices", "columns", "header")
            return {"layout": layout} | {name: getattr(split, name) for name in discovered}

        encoding = [task.source.tokenizer_digest, task.encoder.max_length, task.encoder.has_segments]
        sizes = [stack.vocabulary for stack in task.encoder.spec.stacks]
        division = None if held is None else encode_rows(held)
        key = ["examples", self._cache_key(split), encoding, sizes, self.setup.encoding_settings(), division]
        if recorded := self._recorded_columns(split):
            is_cached = cache.is_cached(self.cache_root, key)
            if not is_cached or cache.cached(self.cache_root, key, build)[1]["columns"] != recorded:
                key = [key, recorded]
        folder, found = cache.cached(self.cache_root, key, build)
        examples = TokenCache(folder, found.pop("layout"))
        split = replace(split, **found)
        for notice in split.notices:
            logger.warning("%s", notice)
        return Dataset(split, examples, self._fingerprint(split), split)

    def _with_records(self, dataset: Dataset) -> Dataset:
        """Copies the examples' records now, since the file may be edited before they are needed."""
        if "examples/record" not in dataset.examples.fields:
            return dataset
        splits = [replace(each.file_split, remarks=Counter()) for each in dataset.sources or [dataset]]
        indices = dataset.examples.column("examples/record")
        wanted = np.zeros(indices.max() + 1, bool)
        wanted[indices] = True
        with versions.unchanged(self._versions(*splits)):
            read = (record for split in splits for record in self.task.read(split))
            numbered = zip(range(len(wanted)), read, strict=False)
            records = RecordFile(
                chunked(((index, record) for index, record in numbered if wanted[index]), RECORDS_A_CHUNK)
            )
        return replace(dataset, records=records)

    def _choose_held_out_rows(self, splits: list[Split]) -> list[np.ndarray | None]:
        """A mask for each file of running text. All are None unless some row has a duplicate."""

        def build(_: Path) -> list[Any]:
            unread = [replace(split, remarks=Counter(), notices=[]) for split in splits]
            with versions.unchanged(self._versions(*splits)):
                whole_file = get_part(self.task, WholeFile)
                texts = dict(enumerate(map(whole_file.running_text, unread)))
                running = {index: each for index, each in texts.items() if each is not None}
                sources = [(each, unread[index].read_as == "plain text") for index, each in running.items()]
                masks = hold_out_running_text(self.task, sources) if sources else None
            found = dict(zip(running, masks or (), strict=False))
            return [[len(found[at]), encode_rows(found[at])] if at in found else None for at in texts]

        settings = [self.data.eval_share, self.task.encoder.max_length, self.setup.encoding_settings()]
        key = ["held out", list(map(self._cache_key, splits)), settings, self.task.schema.columns]
        _, stored = cache.cached(self.cache_root, key, build)
        return [each and decode_rows(each[1], each[0]) for each in stored]

    def _load_undivided(self) -> Dataset:
        if self.task.schema.held_out is not None:
            return self.dataset("train")
        mixed = self._mixture_splits("train")
        splits = mixed or [self.split("train")]
        sources = list(map(self._tokenize, splits, self._choose_held_out_rows(splits)))
        return self._join_mixture(sources) if mixed else sources[0]

    def for_training(self) -> tuple[Dataset, Dataset | None]:
        if self.data.eval and self.data.eval_share:
            raise UserError("Data.eval and Data.eval_share are both set. Keep one.")
        train = self._load_undivided() if self.data.eval_share else self.dataset("train")
        self.setup.observe_training_data([each.split for each in train.sources or [train]])
        if self.data.eval_share:
            return self._divide(train)
        if not self.data.eval:
            if self.data.corpus:
                raise UserError("Data.corpus needs queries to evaluate. Set Data.eval or Data.eval_share.")
            return train, None
        evaluation = self.dataset("eval")
        check_same_columns(train.split, evaluation.split)
        return train, evaluation

    def _divide(self, whole: Dataset) -> tuple[Dataset, Dataset]:
        examples = whole.examples
        held = hold_out_examples(self.task, examples)
        if held.all() or not held.any():
            raise UserError(
                f"Data.eval_share={self.data.eval_share} holds out {held.sum()} of {len(held)} examples. "
                "Both parts need at least one, and the copies of a text stay together."
            )
        kept = replace(whole, examples=examples.only(np.flatnonzero(~held)))
        out = replace(
            whole,
            examples=examples.only(np.flatnonzero(held)),
            split=replace(whole.split, name="eval"),
        )
        return kept, self._with_corpus(self._with_records(out))


def _find_shared_fields(sources: Sequence[Dataset]) -> set[str]:
    each = [set(source.examples.fields) for source in sources]
    uneven = set.union(*each) - set.intersection(*each)
    for field in sorted(uneven - _RECORD_FIELDS - set(_FILL_VALUES)):
        having, lacking = (
            [one.split.path for one in sources if (field in one.examples.fields) == has]
            for has in (True, False)
        )
        raise UserError(
            f"{having[0]} and {lacking[0]} give different kinds of example: only the first has {field}. "
            "Remove one from Data.mixture."
        )
    return set.union(*each) - (uneven & _RECORD_FIELDS)


def _concatenate_sources(sources: Sequence[Dataset]) -> Iterator[Examples]:
    """Yields the examples of all the sources in order, each with the index of its source."""
    wanted = sorted(_find_shared_fields(sources))
    rows_before = 0
    for number, source in enumerate(sources):
        count = len(source.examples)
        for start in range(0, count, RECORDS_A_CHUNK):
            chunk = source.examples.take(np.arange(start, min(start + RECORDS_A_CHUNK, count)))
            fields = {name: chunk.fields[name] for name in wanted if name in chunk.fields}
            for name in set(wanted) - set(fields):
                size = len(chunk) if name == HELD_OUT else chunk.lengths[stream_of(name)].sum()
                fields[name] = np.full(size, _FILL_VALUES[name], np.int32)
            if "examples/record" in fields:
                fields["examples/record"] = fields["examples/record"] + rows_before
            yield Examples(fields, chunk.lengths).updated({SOURCE: np.full(len(chunk), number)})
        rows_before += source.split.rows
