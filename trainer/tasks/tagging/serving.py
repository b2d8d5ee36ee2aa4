"""`serving_text` for tagging: a text's words, tags and entities, as task.py finds them."""

import tensorflow as tf

from trainer.data import readers
from trainer.metrics.entities import CLOSING, OPENING, split_tag
from trainer.models.transformer import Transformer
from trainer.serving.batches import batch_of
from trainer.serving.signature import Mismatch, Request, TextSignature
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.normalizers import members
from trainer.tasks.tagging.data import SPACES, WORDS_BY_THEMSELVES, prepare_to_predict
from trainer.tasks.tagging.task import Tagging

_PADDING = {tf.string: "", tf.int32: -1, tf.float32: 0.0}


def _places_in_windows(sizes: tf.Tensor, starts_a_text: tf.Tensor, room: int) -> tf.Tensor:
    """Where each word starts within its window. A word that does not fit opens the next."""

    def after(used: tf.Tensor, word: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        size, is_first = word
        return tf.where(is_first | (used + size > room), size, used + size)

    return tf.scan(after, (sizes, starts_a_text), tf.constant(0, tf.int64)) - sizes


def _split_text(texts: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Each text as its words and the runs of white space between them, and which of those are words."""
    spaces = f"[{strings.ranges(members(SPACES))}]+"
    segments = strings.cut(texts, f"[{strings.ranges(members(WORDS_BY_THEMSELVES))}]|{spaces}")
    return segments, ~tf.strings.regex_full_match(segments.values, spaces)


def _shift_right(values: tf.Tensor) -> tf.Tensor:
    return tf.concat([values[:1], values[:-1]], 0)


def find_entities(
    segments: tf.RaggedTensor, tagged: tf.Tensor, logits: tf.Tensor, tag_set: list[str]
) -> dict[str, tf.RaggedTensor]:
    """Groups tags as metrics/entities.py does. `tagged` has the flat indices of the tagged `segments`."""
    prefixes, kinds = zip(*map(split_tag, tag_set), strict=True)
    best = tf.argmax(logits, -1)

    def has_prefix(among: str) -> tf.Tensor:
        return tf.gather([prefix in among for prefix in prefixes], best)

    rows = tf.gather(segments.value_rowids(), tagged)
    labels = tf.gather(list(kinds), best)
    is_inside = ~has_prefix("O")
    follows_an_open_entity = _shift_right(is_inside & ~has_prefix(CLOSING)) & (tf.range(tf.size(best)) > 0)
    continues = follows_an_open_entity & (rows == _shift_right(rows)) & (labels == _shift_right(labels))
    opens = is_inside & (has_prefix(OPENING) | ~continues)

    count = tf.reduce_sum(tf.cast(opens, tf.int32))
    entity_of = tf.where(is_inside, tf.cumsum(tf.cast(opens, tf.int32)) - 1, -1)
    firsts = tf.boolean_mask(tagged, opens)
    lasts = tf.math.unsorted_segment_max(tagged, entity_of, count)
    lengths = tf.strings.length(segments.values, "UTF8_CHAR")
    before = tf.cumsum(lengths, exclusive=True)
    starts = before - tf.gather(before, tf.gather(segments.row_starts(), segments.value_rowids()))
    scores = tf.reduce_max(tf.nn.softmax(logits), -1)
    columns = {
        "entities": strings.join(tf.gather(segments.values, tf.ragged.range(firsts, lasts + 1))),
        "entity_labels": tf.boolean_mask(labels, opens),
        "entity_starts": tf.gather(starts, firsts),
        "entity_ends": tf.gather(starts + lengths, lasts),
        "entity_scores": tf.math.unsorted_segment_mean(scores, entity_of, count),
    }
    row_ids = tf.boolean_mask(rows, opens)
    return {
        name: tf.RaggedTensor.from_value_rowids(values, row_ids, segments.nrows(), validate=False)
        for name, values in columns.items()
    }


class TaggingSignature(TextSignature):
    compared_output = "tags"

    def to_request(self, task: Tagging, record: readers.Sentence) -> Request:
        return (record.text or task.text_of(record),)

    def to_record(self, task: Tagging, request: Request) -> readers.Sentence:
        return prepare_to_predict(readers.Sentence([], None, "", text=request[0]))

    def check_answers(
        self, served: dict[str, tf.Tensor], predictions: list[dict], requests: list[Request]
    ) -> None:
        super().check_answers(served, predictions, requests)
        columns = [served[name].numpy() for name in ("entity_labels", "entity_starts", "entity_ends")]
        for (text,), wanted, *own in zip(requests, predictions, *columns, strict=True):
            found = [(tag.decode(), start, end) for tag, start, end in zip(*own, strict=True) if start >= 0]
            if found != [(entity["label"], entity["start"], entity["end"]) for entity in wanted["entities"]]:
                raise Mismatch("entities differ from predict's", text)

    def __call__(self, task: Tagging, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        before, after = task.encoder.frame
        room = task.encoder.max_length - len(before) - len(after)
        # Add a dummy text, since a request with only empty texts would give the model an empty batch.
        segments, is_word = _split_text(strings.valid(tf.concat([text, ["a"]], 0)))
        words = strings.keep(segments, is_word)
        pieces = self.tokenizer.encode(words.values)
        pieces = strings.keep(pieces, strings.positions(pieces) < room)
        has_tokens = pieces.row_lengths() > 0
        sizes = strings.keep(words.with_values(pieces.row_lengths()), has_tokens)
        offsets = _places_in_windows(sizes.values, strings.positions(sizes) == 0, room)
        window_of = tf.cumsum(tf.cast(offsets == 0, tf.int64)) - 1
        window_ids = tf.repeat(window_of, sizes.values)
        windows = tf.RaggedTensor.from_value_rowids(pieces.values, window_ids, validate=False)
        ids, _ = self.tokenizer.add_special_tokens(windows)
        logits = task.serve(model, batch_of(task.encoder, ids))["logits"]
        logits = tf.gather_nd(logits, tf.stack([window_of, len(before) + offsets], 1))
        tags = tf.gather(task.labels.names, tf.argmax(logits, -1))
        outside = tf.fill(tf.shape(words.values), task.outside)
        every = tf.tensor_scatter_nd_update(outside, tf.where(has_tokens), tags)
        tagged = tf.boolean_mask(tf.where(is_word)[:, 0], has_tokens)
        entity_tags = [task.entity_tags[name] for name in task.labels.names]
        outputs = {"tags": words.with_values(every), "words": words}
        outputs |= find_entities(segments, tagged, logits, entity_tags)
        return {name: rows[:-1].to_tensor(_PADDING[rows.dtype]) for name, rows in outputs.items()}
