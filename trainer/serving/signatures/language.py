"""`serving_text` for the tasks that predict tokens: text in, and text out."""

import numpy as np
import tensorflow as tf

from trainer.data.formats.prompts import INSTRUCTION_HEADING
from trainer.data.formats.rows import TextRow
from trainer.data.split import Split
from trainer.layers.dropout import Noise
from trainer.models.generation.logits import among
from trainer.models.transformer import Transformer
from trainer.serving.batches import batch_of
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.detokenizer import Detokenizer
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tasks.base import Task
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.language import NO_LIMIT, GeneratingTask
from trainer.tasks.masked_lm.task import MaskedLM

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


def _framed_once(
    task: Task, tokenizer: GraphTokenizer, text: tf.Tensor, limit: int
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The ids, and which rows were cut."""
    before, after = task.encoder.frame
    ids = _without(_without(tokenizer.encode(task.served_prefix + text), before), after, at_end=True)
    room = max(1, limit - len(before) - len(after))
    places = strings.positions_from_end(ids) if tokenizer.truncate_left else strings.positions(ids)
    return tokenizer.framed(strings.keep(ids, places < room))[0], ids.row_lengths() > room


def _holds(text: tf.Tensor, part: str) -> tf.Tensor:
    return tf.strings.regex_full_match(strings.valid(text), f"(?s).*{strings.literal(part)}.*")


def _write_prompts(task: CausalLM, text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The prompts, and which of them were put under headings or into the chat template.

    What stands round a request is found by how the task writes a probe.
    """
    before, found, after = task.written_prompt(_PROBE).partition(_PROBE)
    if not found or _PROBE in after:
        raise strings.unsupported("chat template")
    text = task.served_prefix + text
    is_framed = tf.fill(tf.shape(text), task.asks_as_chat or task.headed)
    if task.asks_as_chat and task.config.data.as_chat is None and after.strip():
        is_framed = ~_holds(text, after.strip())
    elif task.headed and not task.asks_as_chat:
        is_framed = ~_holds(text, INSTRUCTION_HEADING)
    is_trimmed = task.written_prompt(f" {_PROBE} ") == before + _PROBE + after
    request = strings.python_strip(text) if is_trimmed else text
    return tf.where(is_framed, before + request + after, text), is_framed


def _loses_space(task: CausalLM, written: tf.Tensor, is_framed: tf.Tensor) -> tf.Tensor:
    ends_in_space = tf.strings.regex_full_match(strings.valid(written), "(?s).* ")
    return ends_in_space & ~is_framed & task.space_starts_target


def _measure_kept_ends(task: CausalLM, row: TextRow) -> tuple[int, int]:
    """How many tokens predict keeps at the start and at the end of a prompt that is too long."""
    (ids,) = task.prompter.encode_prompts([row], Split("predict", ""))
    lost = np.flatnonzero(~task.prompter.choose_tokens(row, ids, task.prompt_room, task.prompt_limit))
    if lost[-1] - lost[0] >= len(lost):
        raise strings.unsupported("chat template, which leaves a request no room,")
    return int(lost[0]), len(ids) - 1 - int(lost[-1])


def _cut_prompts(task: CausalLM, ids: tf.RaggedTensor, is_framed: tf.Tensor) -> tf.RaggedTensor:
    long = "a 1 " * task.prompt_limit + "a"
    ends = [_measure_kept_ends(task, row) for row in (TextRow(long, None, ""), task.prompt_row(long))]
    rows = ids.value_rowids()
    kept = tf.gather(tf.constant(ends, tf.int64), tf.gather(tf.cast(is_framed, tf.int32), rows))
    is_at_an_end = (strings.positions(ids) < kept[:, 0]) | (strings.positions_from_end(ids) < kept[:, 1])
    return strings.keep(ids, is_at_an_end | tf.gather(ids.row_lengths() <= task.prompt_limit, rows))


def _prompts(task: CausalLM, tokenizer: GraphTokenizer, text: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """The ids, and which rows were cut."""
    start = task.encoder.frame[0]
    written, is_framed = _write_prompts(task, text)
    trimmed = tf.strings.regex_replace(written, " $", "")
    ids = tokenizer.encode(tf.where(_loses_space(task, written, is_framed), trimmed, written))
    # A chat template writes its own start token, or none.
    lacks_start = ~_has_at(ids, strings.positions(ids), start) & ~(is_framed & task.asks_as_chat)
    missing = tf.ragged.range(tf.cast(lacks_start, tf.int64) * len(start))
    ids = tf.concat([tf.gather(tf.constant(start, tf.int32), missing), ids], 1)
    is_cut = ids.row_lengths() > task.prompt_limit
    return (ids if task.prompt_limit == NO_LIMIT else _cut_prompts(task, ids, is_framed)), is_cut


class GeneratedText(tf.Module):
    inputs = ("text",)

    def __init__(self, task: GeneratingTask, tokenizer: GraphTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=True)

    def _encode(self, task: GeneratingTask, text: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
        if isinstance(task, CausalLM):
            return _prompts(task, self.tokenizer, text)
        return _framed_once(task, self.tokenizer, text, task.prompt_limit)

    def prompts(self, task: GeneratingTask, text: tf.Tensor) -> tf.RaggedTensor:
        return self._encode(task, text)[0]

    def __call__(self, task: GeneratingTask, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        prompts, is_cut = self._encode(task, text)
        generated = task.serve(model, batch_of(task.encoder, prompts))["generated"]
        search = task.search
        was_forced = (generated[:, -1] >= 0) & bool(search.forced_last_ids)
        has_ended = tf.reduce_any(among(generated, search.end_ids), 1) & ~was_forced
        ids = tf.ragged.boolean_mask(generated, generated >= 0)
        is_end = among(ids.values, tuple(task.unwritten_end_ids))
        answer = self.detokenizer(strings.keep(ids, ~(is_end & (strings.positions_from_end(ids) == 0))))
        if isinstance(task, CausalLM) and task.space_starts_target:
            trimmed = tf.strings.regex_replace(answer, "^ ", "", replace_global=False)
            answer = tf.where(_loses_space(task, *_write_prompts(task, text)), trimmed, answer)
        return {"text": answer, "truncated": is_cut | ~has_ended}


class FilledText(tf.Module):
    inputs = ("text",)

    def __init__(self, task: MaskedLM, tokenizer: GraphTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=False)

    def __call__(self, task: MaskedLM, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        mask_token = task.encoder.tokenizer.mask_token
        ids, _ = _framed_once(task, self.tokenizer, text, task.encoder.max_length)
        batch = batch_of(task.encoder, ids)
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
