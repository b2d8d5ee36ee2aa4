"""`serving_text` for the tasks that predict tokens: text in, and text out."""

import tensorflow as tf

from trainer.layers.noise import Noise
from trainer.models.transformer import Transformer
from trainer.serving import tokenizer_strings as strings
from trainer.serving.batches import batch_of
from trainer.serving.detokenizer import Detokenizer
from trainer.serving.tokenizer import GraphTokenizer
from trainer.tasks.base import Task
from trainer.tasks.causal_lm import CausalLM
from trainer.tasks.forms import INSTRUCTION_HEADING
from trainer.tasks.language import GeneratingTask
from trainer.tasks.masked_lm import MaskedLM

_PROBE = "Some words of a request"


def _has_at(rows: tf.RaggedTensor, places: tf.Tensor, wanted: list[int]) -> tf.Tensor:
    """Whether each row has those ids at the places from 0 on."""
    expected = tf.gather(tf.constant([*wanted, -1]), tf.minimum(places, len(wanted)))
    matches = tf.math.unsorted_segment_sum(
        tf.cast(rows.values == expected, tf.int32), rows.value_rowids(), rows.nrows()
    )
    return matches == len(wanted)


def _without(rows: tf.RaggedTensor, wanted: list[int], at_end: bool = False) -> tf.RaggedTensor:
    """Without those ids at their start, or at their end, where they have them."""
    places = strings.positions_from_end(rows) if at_end else strings.positions(rows)
    has_them = _has_at(rows, places, wanted[::-1] if at_end else wanted)
    return strings.keep(rows, ~(tf.gather(has_them, rows.value_rowids()) & (places < len(wanted))))


def _framed_once(task: Task, tokenizer: GraphTokenizer, text: tf.Tensor) -> tf.RaggedTensor:
    before, after = task.encoder.frame
    ids = _without(_without(tokenizer.encode(task.served_prefix + text), before), after, at_end=True)
    room = max(1, task.encoder.max_length - len(before) - len(after))
    places = strings.positions_from_end(ids) if tokenizer.truncate_left else strings.positions(ids)
    return tokenizer.framed(strings.keep(ids, places < room))[0]


def _written(task: CausalLM, text: tf.Tensor) -> tf.Tensor:
    """A prompt under its headings or in the chat template, found by how the task writes a probe."""
    before, found, after = task.written_prompt(_PROBE).partition(_PROBE)
    if not found or _PROBE in after:
        raise strings.unsupported("chat template")
    text = task.served_prefix + text
    if task.written_prompt(f" {_PROBE} ") == before + _PROBE + after:
        text = strings.python_strip(text)
    if task.headed and not task.as_chat:
        has_headings = tf.strings.regex_full_match(text, f"(?s).*{strings.literal(INSTRUCTION_HEADING)}.*")
        return tf.where(has_headings, text, before + text + after)
    return before + text + after


def _prompts(task: CausalLM, tokenizer: GraphTokenizer, text: tf.Tensor) -> tf.RaggedTensor:
    """A long prompt loses its start, but not its start token."""
    start = task.encoder.frame[0]
    ids = tokenizer.encode(_written(task, text))
    starts = _has_at(ids, strings.positions(ids), start) | (
        not task.as_chat
    )  # a template writes its own, or none
    kept = tf.cast(starts, tf.int64) * len(start)
    ids = _without(ids, start)
    ids = strings.keep(
        ids, strings.positions_from_end(ids) < task.prompt_room - tf.gather(kept, ids.value_rowids())
    )
    opening = tf.gather(tf.constant(start, tf.int32), tf.ragged.range(kept))
    return tf.concat([opening, ids], 1)


class GeneratedText(tf.Module):
    inputs = ("text",)

    def __init__(self, task: GeneratingTask, tokenizer: GraphTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=True)

    def prompts(self, task: GeneratingTask, text: tf.Tensor) -> tf.RaggedTensor:
        if isinstance(task, CausalLM):
            return _prompts(task, self.tokenizer, text)
        return _framed_once(task, self.tokenizer, text)

    def __call__(self, task: GeneratingTask, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        generated = task.serve(model, batch_of(task.encoder, self.prompts(task, text)))["generated"]
        ids = tf.ragged.boolean_mask(generated, generated >= 0)
        is_end = tf.reduce_any(ids.values[:, None] == tf.constant(task.unwritten_end_ids, tf.int32), 1)
        return {
            "text": self.detokenizer(strings.keep(ids, ~(is_end & (strings.positions_from_end(ids) == 0))))
        }


class FilledText(tf.Module):
    inputs = ("text",)

    def __init__(self, task: MaskedLM, tokenizer: GraphTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=False)

    def __call__(self, task: MaskedLM, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        mask_token = task.encoder.tokenizer.mask_token
        batch = batch_of(task.encoder, _framed_once(task, self.tokenizer, text))
        is_mask = (batch["tokens/ids"] == task.encoder.tokenizer.mask_token_id) & (batch["tokens/slots"] >= 0)
        hidden = tf.boolean_mask(model(batch=batch, noise=Noise()), tf.reshape(is_mask, [-1]))
        best = tf.argmax(model.heads["language"](hidden, noise=Noise()), -1, tf.int32)
        words = strings.python_strip(
            self.detokenizer(tf.RaggedTensor.from_row_lengths(best, tf.ones_like(best, tf.int64)))
        )
        tokens = tf.RaggedTensor.from_row_lengths(words, tf.reduce_sum(tf.cast(is_mask, tf.int64), 1))

        pieces, is_slot = strings.alternate(
            strings.valid(task.served_prefix + text), strings.literal(mask_token)
        )
        rows = pieces.value_rowids()
        number = strings.positions(pieces) // 2
        is_filled = is_slot & (number < tf.gather(tokens.row_lengths(), rows))  # those past the cut stay
        places = tf.where(is_filled, tf.gather(tokens.row_starts(), rows) + number + 1, 0)
        filled = tf.where(is_filled, tf.gather(tf.concat([[""], words], 0), places), pieces.values)
        return {"text": strings.join(pieces.with_values(filled)), "tokens": tokens.to_tensor("")}
