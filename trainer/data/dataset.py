"""One of the user's files as a token cache, with a summary of how it was read."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer.data.cache import TokenCache
from trainer.data.split import Split

SOURCE = "examples/source"  # in a mixture, the index of each example's file
_DIGESTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Dataset:
    split: Split
    examples: TokenCache
    fingerprint: str  # a digest of the files' content
    file_split: Split  # how the file was read; differs from `split` for held-out examples
    records: Iterable[tuple[int, Any]] | None = (
        None  # (row index, record) pairs, kept for evaluation and prediction
    )
    sources: tuple["Dataset", ...] = ()  # the datasets that a mixture draws from
    corpus: "Dataset | None" = None  # further documents, which an evaluation of retrieval searches

    def describe(self) -> str:
        if self.sources and self.split.name == "train":
            return "\n".join(source.describe() for source in self.sources)
        read = self.file_split
        tokens = self.examples.streams["tokens"]
        mean = tokens["total"] / self.examples.layout["count"]
        counts = [f"{read.rows:,} rows"]
        if len(self.examples) != read.rows:
            unit = "examples" if self.examples.subset is None else "examples on this side of Data.eval_share"
            counts.append(f"{len(self.examples):,} {unit}")
        counts.append(f"{tokens['shortest']} to {tokens['longest']} tokens (mean {mean:.0f})")
        counts += [f"{count:,} {remark}" for remark, count in read.remarks.items() if count]
        title = f"{read.path} ({read.read_as})" if read.read_as else read.path
        corpus = f"\nsearching {self.corpus.describe()}" if self.corpus else ""
        return f"{title}\n{', '.join(counts)}{corpus}"


def count_seen_in_training(train: Dataset, evaluation: Dataset) -> int:
    """Counts the evaluation rows whose text is also in the training data (data leakage)."""
    if "examples/record" not in evaluation.examples.fields:
        return 0
    _, firsts = np.unique(evaluation.examples.column("examples/record"), return_index=True)
    wanted = evaluation.examples.column("examples/digest")[firsts].view(np.int64).ravel()
    known = train.examples.column("examples/digest").view(np.int64).ravel()
    seen = np.zeros(len(wanted), bool)
    for start in range(0, len(known), _DIGESTS_AT_ONCE):
        seen |= np.isin(wanted, known[start : start + _DIGESTS_AT_ONCE])
    return int(seen.sum())
