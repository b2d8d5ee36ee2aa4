"""`serving_text` for question answering: the best span of all windows, as the task itself finds it."""

import math

import tensorflow as tf

from trainer.data import readers
from trainer.models.transformer import Transformer
from trainer.serving.batches import batch_of
from trainer.serving.signature import Request, TextSignature
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.serving.tokenizer.offsets import Offsets
from trainer.tasks.question_answering.task import USUAL_STRIDE, QuestionAnswering


def _best_spans(
    logits: dict[str, tf.Tensor], first: tf.Tensor, count: tf.Tensor, longest: int
) -> tuple[tf.Tensor, ...]:
    """Each window's best score, and that span's ends within its context: `count` tokens from `first`."""
    length = tf.shape(logits["start_logits"], tf.int64)[1]
    starts = tf.range(length)[:, None]
    ends = starts + tf.range(longest, dtype=tf.int64)
    end_logits = tf.gather(logits["end_logits"], tf.minimum(ends, length - 1), axis=1)
    totals = logits["start_logits"][:, :, None] + end_logits
    inside = (starts >= first[:, None, None]) & (ends < (first + count)[:, None, None])
    totals = tf.reshape(tf.where(inside, totals, -math.inf), [-1, length * longest])
    best = tf.argmax(totals, 1)
    start = best // longest - first
    return tf.reduce_max(totals, 1), start, start + best % longest


class QuestionAnsweringSignature(TextSignature):
    inputs = ("text", "pair")  # the question and its context, as Data.text_column and Data.pair_column are
    compared_output = "answer"

    def __init__(self, task: QuestionAnswering, tokenizer: GraphTokenizer) -> None:
        super().__init__(task, tokenizer)
        self.offsets = Offsets(tokenizer, task.encoder.backend)

    def probe_requests(self, task: QuestionAnswering, texts: list[str]) -> list[Request]:
        return list(zip(reversed(texts), texts, strict=True))

    def to_request(self, task: QuestionAnswering, record: readers.Question) -> Request:
        return record.question, record.context

    def to_record(self, task: QuestionAnswering, request: Request) -> readers.Question:
        question, context = request
        return readers.Question("", question, context, None, "")

    def _window_starts(self, task: QuestionAnswering, lengths: tf.Tensor, room: tf.Tensor) -> tf.RaggedTensor:
        stride = task.options.stride
        overlap = tf.minimum(room // 2, USUAL_STRIDE) if stride is None else tf.zeros_like(room) + stride
        has_room = tf.reduce_all((overlap < room) | (lengths <= room))
        tf.debugging.Assert(has_room, ["QuestionAnswering.stride leaves no room."])
        steps = tf.maximum(room - overlap, 1)
        return tf.ragged.range(tf.zeros_like(room), tf.maximum(lengths - overlap, 1), steps)

    def __call__(
        self, task: QuestionAnswering, model: Transformer, text: tf.Tensor, pair: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        pair = strings.valid(pair)
        template = self.tokenizer.templates[True]
        questions = self.tokenizer.encode(strings.python_strip(text, right=False))
        questions = strings.keep(questions, strings.positions(questions) < task.longest_question)
        contexts = self.tokenizer.encode(pair)
        room = task.encoder.max_length - sum(item.special for item in template) - questions.row_lengths()

        starts = self._window_starts(task, contexts.row_lengths(), room)
        text_ids = starts.value_rowids()
        firsts = tf.gather(contexts.row_starts(), text_ids) + starts.values
        limits = tf.minimum(firsts + tf.gather(room, text_ids), tf.gather(contexts.row_limits(), text_ids))
        asked = tf.gather(questions, text_ids)
        passages = tf.gather(contexts.values, tf.ragged.range(firsts, limits))
        windows = self.tokenizer.add_special_tokens(asked, passages)
        logits = task.serve(model, batch_of(task.encoder, *windows))

        specials_before = [item[:2] for item in template].index((0, 1)) - 1
        longest = min(task.options.max_answer_length, task.encoder.max_length)
        context_starts = specials_before + asked.row_lengths()
        scores, start, end = _best_spans(logits, context_starts, limits - firsts, longest)
        chosen = starts.row_starts() + tf.argmax(starts.with_values(scores).to_tensor(-math.inf), 1)
        best = tf.gather(scores, chosen)
        has_answer = best > -math.inf
        if task.may_abstain:
            null_scores = logits["start_logits"][:, 0] + logits["end_logits"][:, 0]
            has_answer &= tf.math.segment_min(null_scores, text_ids) <= best

        def character(offsets: tf.RaggedTensor, tokens: tf.Tensor) -> tf.Tensor:
            """Returns the chosen token's offset, or a padded 0 where there is no answer."""
            indices = tf.where(has_answer, tf.gather(firsts + tokens, chosen) + 1, 0)
            return tf.gather(tf.pad(offsets.values, [[1, 0]]), indices)

        begin, finish = map(character, self.offsets(pair), (start, end))
        spans = tf.strings.substr(pair, begin, tf.maximum(finish - begin, 0), unit="UTF8_CHAR")
        answers = strings.python_strip(spans)
        unindented = strings.python_strip(spans, right=False)
        spaces = tf.strings.length(spans, "UTF8_CHAR") - tf.strings.length(unindented, "UTF8_CHAR")
        return {"answer": answers, "start": tf.where(answers == "", -1, begin + spaces)}
