"""`serving_text` for a causal language model, which writes each prompt as training did."""

import numpy as np
import tensorflow as tf

from trainer.data.formats.prompts import INSTRUCTION_HEADING
from trainer.data.formats.rows import TextRow
from trainer.data.split import Split
from trainer.models.transformer import Transformer
from trainer.serving.batches import has_ids_at
from trainer.serving.signature import Request
from trainer.serving.tokenizer import strings
from trainer.tasks.causal_lm.task import CausalLM
from trainer.tasks.generated_text import GenerationSignature
from trainer.tasks.language import NO_LIMIT

_PROBE = "Some words of a request"


def _contains(text: tf.Tensor, part: str) -> tf.Tensor:
    return tf.strings.regex_full_match(strings.valid(text), f"(?s).*{strings.literal(part)}.*")


def _write_prompts(task: CausalLM, text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The prompts, and which of them were put under headings or into the chat template.

    The text around a request is found by letting the task write a probe.
    """
    before, found, after = task.format.prompt_text(_PROBE).partition(_PROBE)
    if not found or _PROBE in after:
        raise strings.unsupported("chat template")
    text = task.served_prefix + text
    is_wrapped = tf.fill(tf.shape(text), task.format.asks_as_chat or task.format.headed)
    if task.format.asks_as_chat and task.config.data.as_chat is None and after.strip():
        is_wrapped = ~_contains(text, after.strip())
    elif task.format.headed and not task.format.asks_as_chat:
        is_wrapped = ~_contains(text, INSTRUCTION_HEADING)
    is_trimmed = task.format.prompt_text(f" {_PROBE} ") == before + _PROBE + after
    request = strings.python_strip(text) if is_trimmed else text
    return tf.where(is_wrapped, before + request + after, text), is_wrapped


def _loses_space(task: CausalLM, written: tf.Tensor, is_wrapped: tf.Tensor) -> tf.Tensor:
    ends_in_space = tf.strings.regex_full_match(strings.valid(written), "(?s).* ")
    return ends_in_space & ~is_wrapped & task.space_starts_target


def _measure_kept_ends(task: CausalLM, row: TextRow) -> tuple[int, int]:
    """How many tokens predict keeps at the start and at the end of a prompt that is too long."""
    (ids,) = task.sft.encode_prompts([row], Split("predict", ""))
    lost = np.flatnonzero(~task.sft.choose_tokens(row, ids, task.prompt_room, task.prompt_limit))
    if lost[-1] - lost[0] >= len(lost):
        raise strings.unsupported("chat template, which leaves a request no room,")
    return int(lost[0]), len(ids) - 1 - int(lost[-1])


def _cut_prompts(task: CausalLM, ids: tf.RaggedTensor, is_wrapped: tf.Tensor) -> tf.RaggedTensor:
    long = "a 1 " * task.prompt_limit + "a"
    ends = [_measure_kept_ends(task, row) for row in (TextRow(long, None, ""), task.format.prompt_row(long))]
    rows = ids.value_rowids()
    kept = tf.gather(tf.constant(ends, tf.int64), tf.gather(tf.cast(is_wrapped, tf.int32), rows))
    is_at_an_end = (strings.positions(ids) < kept[:, 0]) | (strings.positions_from_end(ids) < kept[:, 1])
    return strings.keep(ids, is_at_an_end | tf.gather(ids.row_lengths() <= task.prompt_limit, rows))


class CausalLMSignature(GenerationSignature):
    def to_record(self, task: CausalLM, request: Request) -> TextRow:
        return task.format.prompt_row(task.served_prefix + request[0])

    def encode_prompts(self, task: CausalLM, text: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
        start = task.encoder.frame[0]
        written, is_wrapped = _write_prompts(task, text)
        trimmed = tf.strings.regex_replace(written, " $", "")
        ids = self.tokenizer.encode(tf.where(_loses_space(task, written, is_wrapped), trimmed, written))
        # A chat template writes its own start token, or none.
        is_chat = is_wrapped & task.format.asks_as_chat
        lacks_start = ~has_ids_at(ids, strings.positions(ids), start) & ~is_chat
        missing = tf.ragged.range(tf.cast(lacks_start, tf.int64) * len(start))
        ids = tf.concat([tf.gather(tf.constant(start, tf.int32), missing), ids], 1)
        is_cut = ids.row_lengths() > task.prompt_limit
        return (ids if task.prompt_limit == NO_LIMIT else _cut_prompts(task, ids, is_wrapped)), is_cut

    def __call__(self, task: CausalLM, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = super().__call__(task, model, text)
        if task.space_starts_target:
            trimmed = tf.strings.regex_replace(outputs["text"], "^ ", "", replace_global=False)
            lost_space = _loses_space(task, *_write_prompts(task, text))
            outputs["text"] = tf.where(lost_space, trimmed, outputs["text"])
        return outputs
