"""Chooses the rows of frozen token tables that must train: those of untrained special tokens.

A base model often has the tokens of its chat template, but never saw them. Their rows then moved together
with those of every other unused token. No adapter on the layers can tell such tokens apart, so the tuned
model could not end its reply.
"""

import logging

import numpy as np

from trainer import config
from trainer.data.dataset import Dataset
from trainer.hub.architecture import Architecture
from trainer.hub.pretrained import Pretrained
from trainer.layers.parameters import TokenRows
from trainer.models.transformer import INPUT_TABLE, OUTPUT_TABLE

logger = logging.getLogger("trainer")

# A share of the median distance between a row and the table's mean. In SmolLM2-135M, the chat tokens lie
# 0.02 and 0.03 from their nearest rows. After its instruction tuning they lie 0.17 and 0.20 from them.
_UNTRAINED_DISTANCE = 0.07
_TOKENS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 4096


def _find_used_tokens(train: Dataset, among: set[int]) -> tuple[set[int], set[int]]:
    """Returns the tokens that the training examples hold, and those that the model is taught to write."""
    ids = train.examples.fields["tokens/ids"]
    loss_mask = train.examples.fields.get("tokens/learnt")
    read: set[int] = set()
    written: set[int] = set()
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        part = slice(start, start + _TOKENS_AT_ONCE)
        targets = ids[part] if loss_mask is None else ids[part][loss_mask[part] > 0]
        read.update(np.flatnonzero(np.bincount(ids[part])).tolist())
        written.update(np.flatnonzero(np.bincount(targets)).tolist())
    return read & among, written & among


def find_untrained_rows(table: np.ndarray, candidates: set[int]) -> set[int]:
    """The candidates that nearly equal another row, or the mean, where transformers starts a new token."""
    ids = np.array(sorted(candidates), np.int64)
    mean = table.mean(0, dtype=np.float64).astype(np.float32)
    rows = table[ids] - mean
    own_squares = np.square(rows).sum(1)
    nearest = own_squares  # Squared distances, which start as those to the mean.
    all_squares = []
    for start in range(0, len(table), _ROWS_AT_ONCE):
        others = table[start : start + _ROWS_AT_ONCE] - mean
        squares = np.square(others).sum(1)
        distances = own_squares[:, None] + squares - 2 * rows @ others.T
        is_itself = ids[:, None] == start + np.arange(len(others))
        nearest = np.minimum(nearest, np.where(is_itself, np.inf, distances).min(1))
        all_squares.append(squares)
    limit = _UNTRAINED_DISTANCE**2 * np.median(np.concatenate(all_squares))
    return set(ids[nearest <= limit].tolist())


def _find_untrained_tokens(
    source: Pretrained, architecture: Architecture, train: Dataset, inputs_train: bool
) -> dict[str, set[int]]:
    """Returns the untrained tokens' ids, by the path of each embedding table that can learn them."""
    tokenizer = source.tokenizer
    read, written = _find_used_tokens(train, set(tokenizer.backend_tokenizer.get_added_tokens_decoder()))
    # Running text holds a start token before each document, but no model needs to write one.
    if tokenizer.bos_token_id != tokenizer.eos_token_id:
        written.discard(tokenizer.bos_token_id)
    if not inputs_train:
        read = set()
    if architecture.spec.heads["language"].tied:
        candidates = {INPUT_TABLE: read | written}
    else:
        candidates = {INPUT_TABLE: read, OUTPUT_TABLE: written}
    body = architecture.spec.body
    untrained = {}
    for path, ids in candidates.items():
        name = source.find(architecture, str(architecture.name_of(f"{path}weight")))
        if name and ids:
            source.check_shape(architecture, name, (body.vocabulary, body.embedding_size))
            untrained[path] = find_untrained_rows(source.tensors[name](), ids)
    return untrained


def choose_token_rows(
    options: config.Model, source: Pretrained, architecture: Architecture, train: Dataset
) -> TokenRows:
    """The rows that an adapter has trained so far, and those of the untrained tokens in `train`."""
    if not options.unfreeze_embeddings:
        return {}
    rows = dict(source.token_rows)
    spec = architecture.spec
    if "language" not in spec.heads or not spec.body.causal:
        return rows
    # Without LoRA, an output layer of its own trains in full.
    freezes_tied_table = options.trainable_layers is not None and spec.heads["language"].tied
    if not (options.uses_lora or freezes_tied_table):
        return rows
    untrained = _find_untrained_tokens(source, architecture, train, options.trainable_layers is None)
    for path, ids in untrained.items():
        if ids:
            known = rows.get(path, ())
            rows[path] = (*known, *sorted(ids - set(known)))
    if ids := set().union(*untrained.values()):
        tokens = ", ".join(source.tokenizer.convert_ids_to_tokens(sorted(ids)))
        logger.info(
            "%s has not learnt the tokens %.200s, so their embeddings train too.", source.name, tokens
        )
    return rows
