"""Text to text with an encoder-decoder, scored on what it generates."""

import re
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.errors import UserError
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks import rows
from trainer.tasks.base import Outputs, Scores, Split
from trainer.tasks.encoding import checked_length
from trainer.tasks.language import GeneratingTask
from trainer.tasks.metrics import Worst

_ROUGE = ("rouge1", "rouge2", "rougeL")


class Seq2Seq(GeneratingTask):
    name = "seq2seq"

    def settle(self, survey: Any, training: bool) -> None:
        limit = self.source.architecture(self.head()).spec.stacks[-1].max_length
        wanted, usual = self.config.data.max_target_length, self.encoder.max_length
        self.max_target_length = checked_length(
            wanted, limit, usual, "Data.max_target_length", self.source.name
        )
        self.usual_new_tokens = wanted or min(self.max_target_length, 128)
        self.start_id = self.search.start_id

    def settings(self) -> dict[str, Any]:
        return {"start": self.start_id, "target_length": self.max_target_length}

    def read(self, split: Split) -> Iterator[rows.TextRow]:
        data = self.config.data
        if split.target_path:
            return rows.aligned(split, split.target_path, data)
        if split.labelled and not readers.holds_records(split.path, data):
            raise UserError(
                f"{split.path} is plain text, so it has no targets. Set Data.{split.name}_target to the file "
                "with a target on each line, or use a table."
            )
        return rows.texts(split, data, target="required" if split.labelled else "optional")

    def encode(self, records: list[rows.TextRow], split: Split) -> Examples:
        columns = rows.framed(self.encoder, records, split)
        if split.labelled:
            framed, cut = self.encoder.framed([record.target for record in records], self.max_target_length)
            split.remarks["cut at Data.max_target_length"] += cut
            # BERT's [CLS] is the decoder's start token: it is fed, never predicted.
            labels = [ids[ids[0] == self.start_id and len(ids) > 1 :] for ids in framed["tokens/ids"]]
            columns |= {
                "targets/ids": [[self.start_id, *ids[:-1]] for ids in labels],
                "targets/labels": labels,
            }
        return Examples.of(columns)

    def text_of(self, record: rows.TextRow) -> str:
        return rows.shown(record.text)

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if not split.labelled:
            return examples
        labels = examples["targets/labels"]
        return examples.with_picks(np.ones(len(labels), bool), labels, "targets")

    def packs(self, split: Split) -> bool:
        return split.name == "train"

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> Any:
        return model(batch=batch, noise=noise) if "targets/ids" in batch else None

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return self.generated(model, batch)

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        import sacrebleu  # these two are slow to import, and needed only here
        from rouge_score.rouge_scorer import RougeScorer

        # The default splitter drops every letter outside ASCII.
        words = types.SimpleNamespace(tokenize=lambda text: re.findall(r"[^\W_]+", text.lower()))
        scorer, worst = RougeScorer(_ROUGE, tokenizer=words), Worst()
        texts, references, rouges = [], [], []
        for record, outputs in results:
            texts.append(self.predict(record, outputs)["text"])
            references.append(record.target)
            rouge = scorer.score(record.target, texts[-1])
            rouges.append([rouge[name].fmeasure for name in _ROUGE])
            if rouges[-1][-1] < 1:
                worst.add(1 - rouges[-1][-1], self.text_of(record), record.target, texts[-1])
        upper, lower = self.encoder.ids(["The", "the"])
        metrics = {
            "bleu": sacrebleu.BLEU(lowercase=upper == lower, force=True)
            .corpus_score(texts, [references])
            .score,
            "chrf": sacrebleu.CHRF(lowercase=upper == lower).corpus_score(texts, [references]).score,
        }
        return Scores(metrics | dict(zip(_ROUGE, np.mean(rouges, 0).tolist(), strict=True)), worst.listed())

    def generation_config(self) -> dict[str, Any] | None:
        # Without a length, transformers would stop after 20 tokens.
        limit = {} if "max_length" in self.generation else {"max_new_tokens": self.search.max_new_tokens}
        return self.generation | limit
