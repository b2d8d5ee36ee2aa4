"""Applies an adapter's changes to the input and output embeddings: whole tables, or some of their rows."""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.hub.adapters.lora import module_of
from trainer.hub.adapters.peft_rules import PeftRules
from trainer.hub.adapters.reading import REMEDY, ROWS_SUFFIX, Adapter, mismatch_error
from trainer.hub.architecture import Architecture, HeadRequest
from trainer.hub.files.config_checks import MAX_VOCABULARY
from trainer.hub.files.tensors import LazyTensor, Tensors, are_equal
from trainer.hub.pretrained import Pretrained
from trainer.layers.parameters import TokenRows
from trainer.models.transformer import INPUT_TABLE, OUTPUT_TABLE


@dataclass(frozen=True)
class AdaptedTables:
    tensors: Tensors = field(default_factory=dict)  # these replace the base model's tensors
    replaced: frozenset[str] = frozenset()  # the names of those that come whole from the adapter
    saved: frozenset[str] = frozenset()  # the paths of the tables that PEFT trains in full
    token_rows: TokenRows = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)  # what changes in config.json
    used: frozenset[str] = frozenset()  # the names of the adapter's tensors that were read for the tables


@dataclass(frozen=True)
class _Table:
    """One embedding table, as the base model and the adapter each store it."""

    names: list[str]  # the names that it may have in a checkpoint, with the usual one first
    base: LazyTensor | None
    replacement: LazyTensor | None
    is_saved: bool
    ids: tuple[int, ...]
    rows: LazyTensor | None

    def merge(self) -> LazyTensor | None:
        table = self.replacement or self.base
        rows = self.rows
        if table is None or rows is None:
            return table

        def read() -> np.ndarray:
            values = np.array(table())
            values[list(self.ids)] = rows()
            return values

        return LazyTensor(table.shape, read)


def language_architecture(source: Pretrained) -> Architecture:
    """The model with its output layer over the vocabulary, or without a head if its family has none."""
    for kind in ("causal_lm", "seq2seq", "masked_lm"):
        with contextlib.suppress(UserError):
            return source.architecture(HeadRequest(kind))
    return source.architecture(HeadRequest("none"))


class _TableReader:
    def __init__(self, base: Pretrained, adapter: Adapter, rules: PeftRules) -> None:
        self.base = base
        self.adapter = adapter
        self.rules = rules
        self.architecture = language_architecture(base)
        self.used: set[str] = set()

    def _take(self, modules: list[str], suffix: str) -> LazyTensor | None:
        names = [module + suffix for module in modules if module + suffix in self.adapter.tensors]
        self.used.update(names)
        return self.adapter.tensors[names[0]] if names else None

    def read(self, path: str) -> _Table | None:
        architecture = self.architecture
        name = architecture.name_of(f"{path}weight")
        if name is None:
            return None
        # An encoder and a decoder that share a table each have another name for it.
        output = architecture.name_of(f"{OUTPUT_TABLE}weight")
        twins = [alias for alias, of in architecture.aliases.items() if of == name and alias != output]
        names = [form for each in (name, *twins) for form in architecture.forms_of(each)]
        modules = list(map(module_of, names))
        stored = self.base.find(architecture, name)
        is_input = path == INPUT_TABLE
        return _Table(
            names=names,
            base=self.base.tensors[stored] if stored else None,
            replacement=self._take(modules, ".weight"),
            is_saved=any(map(self.rules.is_saved_by_name, modules)),
            ids=tuple(next(filter(None, (self.rules.token_indices(each, is_input) for each in modules)), ())),
            rows=self._take(modules, ROWS_SUFFIX),
        )

    def check(self, table: _Table, shape: tuple[int, int]) -> None:
        refuse = functools.partial(mismatch_error, self.adapter, self.base.name)
        name = table.names[0]
        if table.is_saved and table.replacement is None:
            raise refuse(f"it lacks {name}, which its modules_to_save call for")
        stored = table.replacement or table.base
        if stored and stored.shape != shape:
            raise refuse(f"{name} has shape {list(stored.shape)}, where {list(shape)} is needed")
        if not table.ids and table.rows is None:
            return
        if table.rows is None or table.rows.shape != (len(table.ids), shape[1]):
            raise refuse(f"its rows for {name} are not those that trainable_token_indices lists")
        if len(set(table.ids)) < len(table.ids) or max(table.ids, default=shape[0]) >= shape[0]:
            raise refuse(f"its trainable_token_indices repeat an id, or pass the table's {shape[0]:,} rows")


def _follow_input(output: _Table, words: _Table) -> _Table:
    """Passes the input table's changes to a tied output layer, unless PEFT saved an untied copy of that."""
    output = replace(output, base=words.base)
    if output.is_saved:
        return output
    if output.replacement is None and not words.is_saved:
        output = replace(output, replacement=words.replacement)
    if not output.ids or output.ids == words.ids:
        output = replace(output, ids=words.ids, rows=words.rows)
    return output


def _is_changed(table: _Table) -> bool:
    return bool(table.replacement or table.is_saved or table.ids or table.rows)


def _merge_tables(reader: _TableReader, tables: dict[str, _Table], was_tied: bool) -> AdaptedTables:
    """A tied output layer stays tied for as long as it equals the input table."""
    merged = {path: table.merge() for path, table in tables.items()}
    words = merged[INPUT_TABLE]
    output = merged.get(OUTPUT_TABLE)
    is_tied = was_tied and (words is None or output is None or are_equal(words, output))
    tensors: Tensors = {}
    replaced: set[str] = set()
    for path, table in tables.items():
        if tensor := merged[path]:
            names = [name for name in table.names if name in reader.base.tensors] or table.names[:1]
            tensors |= dict.fromkeys(names, tensor)
            if table.replacement and not (table.base and are_equal(table.replacement, table.base)):
                replaced.update(names)
    saved = {path for path, table in tables.items() if table.is_saved}
    language = reader.architecture.spec.heads.get("language")
    has_bias = language is not None and language.bias
    if OUTPUT_TABLE in saved and has_bias and replaced.isdisjoint(tables[OUTPUT_TABLE].names):
        saved.remove(OUTPUT_TABLE)  # It is unchanged, and was saved only because its bias was trained.
    path_in_model = {path: INPUT_TABLE if is_tied else path for path in tables}
    return AdaptedTables(
        tensors,
        frozenset(replaced),
        saved=frozenset(path_in_model[path] for path in saved),
        token_rows={path_in_model[path]: table.ids for path, table in tables.items() if table.ids},
    )


def adapt_tables(base: Pretrained, adapter: Adapter, rules: PeftRules) -> AdaptedTables:
    reader = _TableReader(base, adapter, rules)
    spec = reader.architecture.spec
    if spec.decoder and not spec.shared_embeddings:
        return AdaptedTables()  # Its tables are treated as any other weights of the body or the head.
    words = reader.read(INPUT_TABLE)
    output = reader.read(OUTPUT_TABLE)
    assert words is not None
    if not _is_changed(words) and not (output and _is_changed(output)):
        return AdaptedTables()
    if words.is_saved and spec.decoder:
        raise UserError(
            f"The adapter {adapter.name} has its own {words.names[0]} in modules_to_save, which is not "
            f"supported where an encoder and a decoder share that table. {REMEDY}"
        )
    was_tied = "language" in spec.heads and spec.heads["language"].tied
    if output and was_tied:
        output = _follow_input(output, words)
    vocabulary = (
        words.replacement.shape[0] if words.replacement and words.replacement.shape else spec.body.vocabulary
    )
    is_resized = vocabulary != spec.body.vocabulary
    tables = {INPUT_TABLE: words}
    # A classifier's adapter may resize the input table alone, as it has no use for the other.
    if output and (_is_changed(output) or not is_resized):
        tables[OUTPUT_TABLE] = output
    for table in tables.values():
        reader.check(table, (min(vocabulary, MAX_VOCABULARY), spec.body.embedding_size))
    config = {"vocab_size": vocabulary} if is_resized else {}
    return replace(_merge_tables(reader, tables, was_tied), config=config, used=frozenset(reader.used))
