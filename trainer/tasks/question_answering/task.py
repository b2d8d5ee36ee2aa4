"""Extractive question answering. A long context is read through overlapping windows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from trainer.data import readers
from trainer.data.examples import Examples
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.hub.architecture import HeadRequest
from trainer.labels.merging import merge_scans
from trainer.layers.dropout import DropoutRng
from trainer.metrics import squad
from trainer.metrics.classification import WorstMistakes
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Losses, Outputs, Scores, Task, by_row, settings_property
from trainer.tasks.parts import Exporting, PretrainedHead, Serving, Setup
from trainer.tasks.question_answering.settings import QuestionAnsweringSettings
from trainer.tokenization import preview
from trainer.tokenization.tokenizer import TRUNCATED
from trainer.tokenization.truncation import Span

USUAL_STRIDE = 128


class Window(NamedTuple):
    ids: list[int]
    types: list[int]
    context_start: int
    offsets: Sequence[Span]  # of the context's tokens, in characters


def _locate_answer(windows: list[Window], answer: Span | None) -> list[Span | None]:
    """Returns the answer's first and last token in each window, or None where it is not all there."""
    if answer is None:
        return [None] * len(windows)
    first, last = answer
    overlaps = [
        [index for index, (start, end) in enumerate(window.offsets) if start < last and first < end]
        for window in windows
    ]
    covering = [window.offsets[i] for window, inside in zip(windows, overlaps, strict=True) for i in inside]
    found: list[Span | None] = []
    for (_, _, shift, offsets), inside in zip(windows, overlaps, strict=True):
        is_whole = inside and offsets[inside[0]] == covering[0] and offsets[inside[-1]] == covering[-1]
        found.append((shift + inside[0], shift + inside[-1]) if is_whole else None)
    return found


class QuestionAnswering(Task, Setup, PretrainedHead, Exporting, Serving):
    name = "question_answering"
    pipeline_tag = "question-answering"
    text_signature = "trainer.tasks.question_answering.serving.QuestionAnsweringSignature"
    takes_pairs = True
    default_max_length = 384
    options = settings_property(QuestionAnsweringSettings)

    def scan(self, split: Split) -> Any:
        return {"unanswerable": sum(not question.answers for question in self.read(split))}

    def merge_scans(self, scans: dict[str, Any]) -> Any:
        return merge_scans(scans)

    def setup(self, scan: Any, training: bool) -> None:
        source = self.source
        has_head = "heads.span.output.weight" in source.tensors or source.has_head(self.name)
        self.new_output = not has_head  # In some families a classifier's output layer has the same name.
        if not training and not has_head:
            raise UserError(f"{source.name} has no trained question-answering head. Train it first.")
        self.may_abstain = self.options.allow_no_answer
        if self.may_abstain is None:
            seen = bool(scan and scan["unanswerable"])
            self.may_abstain = seen if training else source.notes.get("no_answer", seen)

    def head(self) -> HeadRequest:
        return HeadRequest(self.name)

    def read(self, split: Split) -> Iterator[readers.Question]:
        for question in readers.read_questions(split.path, self.config.data, keep_blank=not split.labelled):
            split.read_as = "; ".join(filter(None, ["questions with their contexts", question.read_as]))
            if split.labelled and question.answers is None:
                raise UserError(f"{question.where} has no answers. Give an empty list if it is unanswerable.")
            yield question

    def _tokenize(self, records: list[readers.Question]) -> list[Any]:
        pairs = [(record.question.lstrip(), record.context) for record in records]
        return self.encoder.encode_untruncated(pairs, special=True)

    @property
    def longest_question(self) -> int:
        return min(self.options.max_question_length, self.encoder.max_length // 2 - 2)

    def _make_windows(self, encoding: Any) -> list[Window]:
        max_length = self.encoder.max_length
        parts = encoding.sequence_ids
        ids = encoding.ids
        types = encoding.type_ids
        offsets = encoding.offsets
        question = [i for i, part in enumerate(parts) if part == 0]
        dropped = set(question[self.longest_question :])
        first = parts.index(1) if 1 in parts else len(ids) - 1
        after = first + parts.count(1)
        context = range(first, after)
        head = [i for i in range(first) if i not in dropped]
        tail = list(range(after, len(ids)))
        room = max_length - len(head) - len(tail)
        overlap = min(USUAL_STRIDE, room // 2) if self.options.stride is None else self.options.stride
        if overlap >= room and len(context) > room:
            raise UserError(
                f"QuestionAnswering.stride is {overlap}, but a window has room for only {room} tokens of "
                "context. Lower it, or raise Data.max_length."
            )
        windows = []
        for start in range(0, max(1, len(context) - overlap), max(1, room - overlap)):
            inside = context[start : start + room]
            indices = [*head, *inside, *tail]
            spans = offsets[inside.start : inside.stop]
            windows.append(Window([ids[i] for i in indices], [types[i] for i in indices], len(head), spans))
        return windows

    @staticmethod
    def _find_answer_span(record: readers.Question, split: Split) -> Span | None:
        if not (split.labelled and record.answers):
            return None
        text, start = record.answers[0]
        start = start + len(text) - len(text.lstrip())
        text = text.strip()
        if start < 0 or not record.context.startswith(text, start):
            indices = [found.start() for found in re.finditer(re.escape(text), record.context)]
            if not indices:
                raise UserError(
                    f"{record.where}: the answer {text!r} is not in the context. Copy it exactly."
                )
            start = min(indices, key=lambda index: abs(index - start))
            split.remarks["with answer_start moved to the answer's text"] += 1
        return start, start + len(text)

    def encode(self, records: list[readers.Question], split: Split) -> Examples:
        columns: dict[str, list[Any]] = defaultdict(list)
        for index, (record, encoding) in enumerate(zip(records, self._tokenize(records), strict=True)):
            answer = self._find_answer_span(record, split)
            windows = self._make_windows(encoding)
            is_cut = encoding.sequence_ids.count(0) > self.longest_question
            split.remarks["with the question cut"] += is_cut
            labels = _locate_answer(windows, answer)
            for window, ends in zip(windows, labels, strict=True):
                columns["tokens/ids"].append(window.ids)
                columns["examples/ends"].append(ends or (0, 0))  # The first token stands for "not here".
                columns["examples/record"].append(index)
                if split.name == "predict":
                    columns[TRUNCATED].append(is_cut)
                if self.encoder.has_segments:
                    columns["tokens/types"].append(window.types)
            split.remarks["with the answer in no single window"] += bool(answer) and not any(labels)
        return Examples.of(columns)

    def text_of(self, record: readers.Question) -> str:
        return f"{record.question} | {record.context}"

    def describe_example(self, example: dict[str, np.ndarray]) -> str:
        ids = example["tokens/ids"]
        start, end = example["examples/ends"]
        indices = np.arange(len(ids))
        # Index 0 stands for no answer: none is in this window, or none was given.
        return preview.marked(self.encoder, ids, (indices >= max(start, 1)) & (indices <= end))

    def forward(self, model: Transformer, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        token_noise = noise.over(batch.segment_ids, batch.position_ids)
        return model.heads["span"](model(batch=batch, noise=noise), noise=token_noise)

    def losses(self, model: Transformer, hidden: Any, batch: Batch, noise: DropoutRng) -> Losses:
        # Each softmax runs over one example's tokens. Padding counts as one more example, which is dropped.
        count = tf.shape(batch.example_mask)[0]
        real = batch.example_mask[:, None]
        examples = tf.reshape(tf.where(batch.example_indices >= 0, batch.example_indices, count), [-1])
        largest = tf.math.unsorted_segment_max(hidden, examples, count + 1)
        shifted = hidden - tf.stop_gradient(tf.gather(largest, examples))
        totals = tf.math.unsorted_segment_sum(tf.exp(shifted), examples, count + 1)[:count]
        answer_indices = batch.first_token_indices[:, None] + batch["examples/ends"]
        chosen = tf.stack([tf.gather(shifted[:, side], answer_indices[:, side]) for side in (0, 1)], 1)
        return {"loss": tf.reduce_sum(real * (tf.math.log(totals + (1 - real)) - chosen)) / 2}

    def outputs(self, model: Transformer, hidden: Any, batch: Batch, split: Split) -> dict[str, tf.Tensor]:
        return {"tokens/logits": hidden}

    @property
    def serves_segments(self) -> bool:
        return self.encoder.has_segments

    def serve(self, model: Transformer, batch: Batch) -> dict[str, tf.Tensor]:
        logits = by_row(self.forward(model, batch, DropoutRng()), batch)
        return {"start_logits": logits[..., 0], "end_logits": logits[..., 1]}

    def predict(self, record: readers.Question, outputs: Outputs) -> dict[str, Any]:
        longest = self.options.max_answer_length
        best = -np.inf
        span = (0, 0)
        for window, output in zip(self._make_windows(self._tokenize([record])[0]), outputs, strict=False):
            logits = output["tokens/logits"][window.context_start :][: len(window.offsets)]
            lengths = np.arange(len(logits))[None] - np.arange(len(logits))[:, None]
            totals = np.where((lengths >= 0) & (lengths < longest), logits[:, :1] + logits[:, 1], -np.inf)
            if totals.size and totals.max() > best:
                start, end = divmod(int(totals.argmax()), len(totals))
                best = totals.max()
                span = (window.offsets[start][0], window.offsets[end][1])
        if self.may_abstain and min(output["tokens/logits"][0].sum() for output in outputs) > best:
            span = (0, 0)
        text = record.context[span[0] : span[1]]
        start_at = span[0] + len(text) - len(text.lstrip()) if text else None
        return {"id": record.id, "answer": text.strip(), "start": start_at}

    def score(self, results: Iterator[tuple[Any, Outputs]]) -> Scores:
        matches = []
        worst = WorstMistakes()
        for record, outputs in results:
            accepted = [text for text, _ in record.answers]
            answer = self.predict(record, outputs)["answer"]
            exact, f1 = squad.match(answer, accepted)
            matches.append((exact, f1))
            if not exact:
                worst.add(1 - f1, self.text_of(record), " / ".join(dict.fromkeys(accepted)), answer)
        exact, f1 = np.mean(matches, axis=0)
        return Scores({"exact_match": float(exact), "f1": float(f1)}, worst.to_list())

    def exported_notes(self) -> dict[str, Any]:
        return {"no_answer": self.may_abstain}
