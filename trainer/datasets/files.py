"""Prepares the files of one job as datasets."""

import contextlib
import dataclasses
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer import storage
from trainer.data import cache, readers, versions
from trainer.data.cache import TokenCache
from trainer.data.examples import Examples
from trainer.data.order import held_out
from trainer.data.spool import Spool
from trainer.datasets.dataset import Dataset
from trainer.datasets.mixing import joined_chunks
from trainer.datasets.task_code import code_digest
from trainer.errors import UserError
from trainer.gin_config import shipped, spelled
from trainer.storage.scratch import scratch_folder
from trainer.tasks.base import Task, in_chunks
from trainer.tasks.columns import check_same_columns
from trainer.tasks.split import Split

logger = logging.getLogger("trainer")

_NOT_ABOUT_ENCODING = (
    "train",
    "eval",
    "predict",
    "train_target",
    "eval_target",
    "eval_share",
    "pack",
    "mixture",
)
_TASK_OPTIONS = (
    "Classification.label_separator",
    "MaskedLM.sentence_objective",
    "QuestionAnswering.stride",
    "QuestionAnswering.max_question_length",
)


class Files:
    def __init__(self, task: Task, cache_root: Path | None = None) -> None:
        self.task = task
        self.data = task.config.data
        self._seen: dict[str, versions.Version] = {}
        self._code = code_digest(task)
        self.cache_root = cache_root or storage.cache_folder() / "tokens"
        if self._code is None:
            # Nothing would show that the task has changed, so its cache lasts only as long as this job.
            cleanup = contextlib.ExitStack()
            self.cache_root = cleanup.enter_context(scratch_folder(self.cache_root))
            weakref.finalize(self, cleanup.close)

    def _cached(self, key: list[Any], build: Callable[[Path], Any]) -> tuple[Path, Any]:
        return cache.cached(self.cache_root, key, build)

    def _mixed(self, name: str) -> list[Split]:
        """The sources, if that split is a mixture."""
        paths = self.data.mixture if name == "train" else None
        return [self.split(name, readers.split_folder(path, name)) for path in paths or ()]

    def split(self, name: str, path: str | None = None) -> Split:
        path = path or self.task.config.required(f"Data.{name}")
        targets = getattr(self.data, f"{name}_target", None)
        if targets and not self.task.reads_target_files:
            raise UserError(f"Data.{name}_target is set, but {self.task.name} generates no text. Unset it.")
        ignores_labels = not self.task.needs_labels(name)
        return Split(name, shipped(path), targets, schema=self.task.schema, ignores_labels=ignores_labels)

    def _version(self, path: str) -> versions.Version:
        if path not in self._seen:
            self._seen[path] = versions.Version(path)
        return self._seen[path]

    def _versions(self, split: Split) -> list[versions.Version]:
        return [self._version(path) for path in (split.path, split.target_path) if path]

    def _fingerprint(self, split: Split) -> str:
        targets = self._version(split.target_path) if split.target_path else None
        return versions.fingerprint(self._version(split.path), targets)

    def _key(self, split: Split) -> list[Any]:
        parameters = self.task.config.parameters()
        return [
            self._code,
            spelled(self.task.config.run.task),
            self.task.config.own_statements if self.task.config.own_bindings else None,
            [split.name, split.labelled, Path(split.path).suffixes, self._fingerprint(split)],
            [[file.suffixes for file in version.digests] for version in self._versions(split)],
            {name: value for name, value in vars(self.data).items() if name not in _NOT_ABOUT_ENCODING},
            [parameters[name] for name in _TASK_OPTIONS],
        ]

    def survey(self, name: str) -> Any:
        if sources := self._mixed(name):
            return self.task.merged_survey({split.path: self._survey(split) for split in sources})
        return self._survey(self.split(name))

    def _survey(self, split: Split) -> Any:
        def build(_: Path) -> Any:
            with versions.unchanged(self._versions(split)):
                return self.task.survey(split)

        _, survey = self._cached(["survey", self._key(split)], build)
        return survey

    def _checked(self, split: Split) -> Iterator[Examples]:
        spec = self.task.encoder.spec
        for chunk in self.task.chunks(split):
            for field, stack in (("tokens/ids", spec.body), ("targets/labels", spec.stacks[-1])):
                # A device would read such an id as zeros or as the last row, without a word.
                if field in chunk.fields and (largest := chunk[field].max(initial=0)) >= stack.vocabulary:
                    raise UserError(
                        f"The tokenizer gives the id {largest} for a text in {split.path}, but the model's "
                        f"vocab_size is {stack.vocabulary}. Use the tokenizer that belongs to the model."
                    )
            yield chunk

    def dataset(self, name: str) -> Dataset:
        if sources := self._mixed(name):
            return self._mixture([self._dataset(split) for split in sources])
        dataset = self._dataset(self.split(name))
        return dataset if name == "train" else self._with_records(dataset)

    def _mixture(self, sources: list[Dataset]) -> Dataset:
        key = ["mixture", [source.examples.folder.name for source in sources]]
        examples = TokenCache(
            *self._cached(key, lambda folder: cache.write_examples(folder, joined_chunks(sources)))
        )
        split = dataclasses.replace(self.split("train"), rows=sum(source.split.rows for source in sources))
        fingerprint = cache.digest([source.fingerprint for source in sources])
        return Dataset(split, examples, fingerprint, split, sources=tuple(sources))

    def _dataset(self, split: Split) -> Dataset:
        task = self.task

        def build(folder: Path) -> dict[str, Any]:
            logger.info("Tokenising %s", split.path)
            with versions.unchanged(self._versions(split)):
                layout = cache.write_examples(folder, self._checked(split))
            if not layout["count"]:
                raise UserError(f"{split.path} holds no examples. Check Data.{split.name}.")
            learnt = ("read_as", "rows", "remarks", "notices", "columns", "header")
            return {"layout": layout} | {name: getattr(split, name) for name in learnt}

        encoding = [task.source.tokenizer_digest, task.encoder.max_length, task.encoder.has_segments]
        sizes = [stack.vocabulary for stack in task.encoder.spec.stacks]
        folder, found = self._cached(["examples", self._key(split), encoding, sizes, task.settings()], build)
        examples = TokenCache(folder, found.pop("layout"))
        split = dataclasses.replace(split, **found)
        for notice in split.notices:
            logger.warning("%s", notice)
        return Dataset(split, examples, self._fingerprint(split), split)

    def _with_records(self, dataset: Dataset) -> Dataset:
        """Sets the examples' records aside now, since the file may be edited before they are needed."""
        if "examples/record" not in dataset.examples.fields:
            return dataset
        splits = [
            dataclasses.replace(each.file_split, remarks=Counter()) for each in dataset.sources or [dataset]
        ]
        places = dataset.examples.column("examples/record")
        wanted = np.zeros(places.max() + 1, bool)
        wanted[places] = True
        with versions.unchanged([version for split in splits for version in self._versions(split)]):
            read = (record for split in splits for record in self.task.read(split))
            numbered = zip(range(len(wanted)), read, strict=False)
            records = Spool(in_chunks((place, record) for place, record in numbered if wanted[place]))
        return dataclasses.replace(dataset, records=records)

    def for_training(self) -> tuple[Dataset, Dataset | None]:
        if self.data.eval and self.data.eval_share:
            raise UserError("Data.eval and Data.eval_share are both set. Keep one.")
        whole = self.dataset("train")
        if self.data.eval:
            evaluation = self.dataset("eval")
            check_same_columns(whole.split, evaluation.split)
            return whole, evaluation
        if not self.data.eval_share:
            return whole, None
        examples = whole.examples
        groups = examples.fields.get("examples/record", np.arange(len(examples)))
        strata = self.task.strata(examples.column)
        held = held_out(
            groups, np.zeros(len(groups), int) if strata is None else strata, self.data.eval_share
        )
        if held.all() or not held.any():
            raise UserError(
                f"Data.eval_share={self.data.eval_share} holds out {held.sum()} of {len(held)} examples. "
                "Both parts need at least one."
            )
        kept = dataclasses.replace(whole, examples=examples.only(np.flatnonzero(~held)))
        out = dataclasses.replace(
            whole,
            examples=examples.only(np.flatnonzero(held)),
            split=dataclasses.replace(whole.split, name="eval"),
        )
        return kept, self._with_records(out)
