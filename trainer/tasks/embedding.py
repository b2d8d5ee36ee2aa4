"""Sentence embeddings. A text is compared with all the others of its step, wherever they are computed.

Each text is an example. It adds a line to the step's table: its unit vector, a one, and its pair's score.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.config import Config
from trainer.data.examples import Examples
from trainer.errors import UserError, suggestion
from trainer.hub.architecture import HeadRequest
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_modules import sentence_modules
from trainer.layers.noise import Noise
from trainer.models.stack import Batch
from trainer.models.transformer import Transformer
from trainer.tasks import likeness, pooling, preview, rows
from trainer.tasks.base import Outputs, Scores, Task, in_chunks
from trainer.tasks.encoding import Encoder
from trainer.tasks.split import Split
from trainer.tasks.surveys import added, check_alike
from trainer.tasks.text_groups import TextGroup, column_to_embed, text_groups

_PLACE = "examples/place"  # a text's line in the table. Only a training step has it.
_FACTS = 2  # the columns of the table that follow the vector
_ROLES = ("anchor", "positive", "negative")
_REPEATED = "texts that repeat an earlier one (false negatives, where they meet in a step)"
_COPIES_OF_THE_LOGITS = 4  # with their mask, softmax and gradient


class Embedding(Task):
    name = "embedding"
    spans_steps = True
    examples_a_record = 2
    is_scored = False  # whether the surveyed file's pairs are

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        modules = sentence_modules(source)
        if lacking := modules.lacking():
            raise UserError(
                f"{source.name} uses {' and '.join(lacking)} of sentence-transformers, which this trainer "
                "lacks. It has Transformer, Pooling and Normalize."
            )
        if self.encoder.spec.decoder is not None:
            raise UserError(f"{source.name} has an encoder and a decoder. To embed, use a model with one.")
        self.encoder = Encoder(source, config.data, modules.max_length or self.usual_length)
        if config.data.prefix:
            modules = modules.with_one_prompt(config.data.prefix)
        self.modules = dataclasses.replace(
            modules, poolings=modules.poolings or ["mean"], max_length=self.encoder.max_length
        )
        wanted = config.embedding.prompt
        if wanted and wanted not in modules.prompts:
            known = suggestion(wanted, modules.prompts) if modules.prompts else "Use Data.prefix."
            raise UserError(f"Embedding.prompt is {wanted!r}, but {source.name} has no such prompt. {known}")

    def survey(self, split: Split) -> Any:
        most = 0
        scores: set[float | None] = set()
        for group in text_groups(split, self.config.data):
            most = max(most, len(group.texts))
            if len(scores) < 2:
                scores.add(group.score)
        return {"texts": most, "scored": None not in scores, "varied": len(scores) > 1}

    def merged_survey(self, surveys: dict[str, Any]) -> Any:
        check_alike({path: "scores" if survey["scored"] else "no scores" for path, survey in surveys.items()})
        return added(surveys) | {"texts": max(survey["texts"] for survey in surveys.values())}

    def settle(self, survey: Any, training: bool) -> None:
        if training:
            # sentence-transformers would put the export's texts through it, unlike those of training.
            self.encoder.tokenizer.chat_template = None
        if not (survey and survey["texts"]):
            return
        self.examples_a_record = survey["texts"]
        self.is_scored = survey["scored"]
        if training and self.is_scored and not survey["varied"]:
            raise UserError(
                f"All pairs of {self.config.data.train} have the same score, so there is no order to learn. "
                'If all are alike, remove the scores and name the texts "anchor" and "positive".'
            )
        if training and self.config.training.batch_size == 1 and self.examples_a_record == 2:
            raise UserError("Training.batch_size is 1, so a pair has nothing to be compared with. Raise it.")

    def head(self) -> HeadRequest:
        return HeadRequest("bare")

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.modules) | {"prompt": self.served_prefix}

    # Reading and encoding.

    @property
    def served_prefix(self) -> str:
        wanted = self.config.embedding.prompt
        return self.modules.prompts[wanted] if wanted else self.modules.prompt()

    def read(self, split: Split) -> Iterator[Any]:
        data = self.config.data
        if split.labelled:
            return text_groups(split, data)
        if split.path == data.eval and not data.predict:  # an export checks itself on these
            groups = text_groups(split, data)
            return (rows.TextRow(self.served_prefix + each.texts[0], None, each.where) for each in groups)
        column = column_to_embed(split, data)
        return rows.texts(
            split, dataclasses.replace(data, prefix=self.served_prefix, text_column=column, pair_column=None)
        )

    def text_of(self, record: Any) -> str:
        return record.texts[0] if isinstance(record, TextGroup) else record.text

    def _prompt_of(self, group: TextGroup, role: int) -> str:
        if group.score is not None:  # neither text asks for the other
            return self.modules.prompt()
        return self.modules.prompt("document", "passage", "corpus") if role else self.modules.prompt("query")

    def _unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens the pooling leaves out, as sentence-transformers counts them."""
        if self.modules.pools_prompt or not prompt:
            return 0
        (encoding,) = self.encoder.whole([prompt], special=True)
        return len(encoding) - (encoding.ids[-1] in self.encoder.tokenizer.all_special_ids)

    def encode(self, records: list[Any], split: Split) -> Examples:
        if not split.labelled:
            return Examples.of(rows.framed(self.encoder, records, split))
        members = [(place, role) for place, group in enumerate(records) for role in range(len(group.texts))]
        prompts = [self._prompt_of(records[place], role) for place, role in members]
        texts = [
            prompt + records[place].texts[role]
            for prompt, (place, role) in zip(prompts, members, strict=True)
        ]
        columns, cut = self.encoder.framed(texts)
        split.remarks[f"texts {rows.CUT}"] += cut
        unpooled = {prompt: self._unpooled(prompt) for prompt in set(prompts)}
        columns["examples/unpooled"] = [unpooled[prompt] for prompt in prompts]
        columns["examples/record"], columns["examples/role"] = zip(*members, strict=True)
        if records[0].score is not None:
            columns["examples/score"] = [records[place].score for place, _ in members]
        return Examples.of(columns)

    def chunks(self, split: Split) -> Iterator[Examples]:
        hashes = []
        for examples in super().chunks(split):
            if split.labelled and "examples/score" not in examples.fields:
                hashes.append(
                    np.array([hash(each["tokens/ids"].tobytes()) for each in examples.one_by_one()])
                )
            yield examples
        if hashes:
            every = np.concatenate(hashes)
            split.remarks[_REPEATED] = len(every) - len(np.unique(every))

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        text = preview.plain(self.encoder, example["tokens/ids"])
        if "examples/role" not in example:
            return text
        role = min(int(example["examples/role"]), len(_ROLES) - 1)
        if "examples/score" not in example:
            return f"{_ROLES[role]}: {text}"
        return (
            preview.labelled(self.encoder, example["tokens/ids"], float(example["examples/score"]))
            if role
            else text
        )

    def describe_labels(self) -> str:
        loss = (
            "scored pairs, with CoSENT"
            if self.is_scored
            else "each anchor picks its positive from the whole step"
        )
        steps = [f"{' + '.join(self.modules.poolings)} pooling", *["normalised"] * bool(self.modules.later)]
        return f"{loss}; {', '.join(steps)}"

    # The loss.

    def augment(self, examples: Examples, split: Split, epoch: int) -> Examples:
        if split.name != "train":
            return examples
        roles = examples["examples/role"]
        records = np.cumsum(roles == 0) - 1
        return examples.updated({_PLACE: records * self.examples_a_record + roles})

    def weights(self, examples: Examples) -> dict[str, float]:
        if _PLACE not in examples.fields:
            return {}  # `score` takes the loss, once it has all the vectors
        return {"loss": 1 if self.is_scored else int(np.sum(examples["examples/role"] == 0))}

    def forward(self, model: Transformer, batch: Batch, noise: Noise) -> tf.Tensor:
        hidden = model(batch=batch, noise=noise)
        unpooled = batch.get("examples/unpooled")
        if unpooled is None:
            unpooled = tf.fill(tf.shape(batch["examples/first"]), self._unpooled(self.served_prefix))
        return tf.concat(
            [pooling.pooled(mode, hidden, batch, unpooled) for mode in self.modules.poolings], -1
        )

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: Noise) -> dict[str, tf.Tensor]:
        return {}

    def table_shape(self, width: int) -> tuple[int, ...]:
        return (
            self.config.training.batch_size,
            self.examples_a_record,
            width * len(self.modules.poolings) + _FACTS,
        )

    def table_part(self, hidden: Any, batch: Batch) -> tf.Tensor:
        real = batch["examples/real"]
        facts = tf.stack([real, batch.get("examples/score", 0 * real)], -1)
        lines = tf.concat([tf.math.l2_normalize(hidden, -1), facts], -1)
        records, texts, _ = self.table_shape(0)
        table = tf.math.unsorted_segment_sum(lines, tf.where(real > 0, batch[_PLACE], -1), records * texts)
        return tf.reshape(table, [records, texts, lines.shape[-1]])

    def _loss(self, table: tf.Tensor, is_scored: bool) -> tf.Tensor:
        vectors = table[..., :-_FACTS]
        present = table[..., -2] > 0
        if is_scored:
            return likeness.cosent_loss(vectors, present, table[:, 0, -1], self.config.embedding.scale)
        return likeness.ranking_loss(vectors, present, self.config.embedding.scale)

    def table_losses(self, table: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": self._loss(table, self.is_scored)}

    def table_bytes(self, width: int) -> int:
        records, texts, columns = self.table_shape(width)
        return 4 * _COPIES_OF_THE_LOGITS * records * (texts * columns + records * (texts - 1))

    # Predictions, scores and the export.

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        is_normalised = split.labelled or "Normalize" in self.modules.later
        return {"examples/embedding": tf.math.l2_normalize(hidden, -1) if is_normalised else hidden}

    def predict(self, record: Any, outputs: Outputs) -> dict[str, Any]:
        return {"embedding": outputs[0]["examples/embedding"].tolist()}

    def _loss_in_file_order(self, groups: list[TextGroup], vectors: list[np.ndarray]) -> float:
        """As training would have it, in steps of the batch size."""
        is_scored = groups[0].score is not None
        losses = []
        for step in in_chunks(range(len(groups)), self.config.training.batch_size):
            texts = max(len(vectors[place]) for place in step)
            table = np.zeros([len(step), texts, vectors[0].shape[1] + _FACTS], np.float32)
            for lines, place in zip(table, step, strict=True):
                lines[: len(vectors[place]), :-_FACTS] = vectors[place]
                lines[: len(vectors[place]), -_FACTS:] = 1, groups[place].score or 0
            with tf.device("/device:CPU:0"):
                losses.append(float(self._loss(tf.constant(table), is_scored)))
        return sum(losses) / len(losses if is_scored else groups)

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        groups = []
        vectors = []
        for group, outputs in results:
            groups.append(group)
            vectors.append(np.stack([output["examples/embedding"] for output in outputs]))
        scoring = likeness.retrieval_scores if groups[0].score is None else likeness.pair_scores
        scores = scoring(groups, vectors)
        return Scores({"loss": self._loss_in_file_order(groups, vectors)} | scores.metrics, scores.mistakes)

    @property
    def text_inputs(self) -> tuple[str, ...]:
        return ("text",)

    def exported_files(self) -> dict[str, Any]:
        return self.modules.files(self.encoder.spec.body.block.width)
