"""`serving_text` for the tasks that generate."""

from typing import Any

import tensorflow as tf

from trainer.data.split import Split
from trainer.models.generation.logits import among
from trainer.models.transformer import Transformer
from trainer.serving.batches import batch_of, encode_texts, padded
from trainer.serving.signature import Mismatch, Request, TextSignature
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.detokenizer import Detokenizer
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tasks.language import GeneratingTask

_GENERATED = ["Crème brûlée 😀 is", "The parcel didn't arrive, so"]


class GenerationSignature(TextSignature):
    def __init__(self, task: GeneratingTask, tokenizer: GraphTokenizer) -> None:
        super().__init__(task, tokenizer)
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=True)

    def encode_prompts(self, task: Any, text: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor]:
        """The ids, and which rows were cut."""
        return encode_texts(task.encoder, self.tokenizer, task.served_prefix + text, task.prompt_limit)

    def choose_requests_to_run(self, task: GeneratingTask, requests: list[Request]) -> list[Request]:
        """Generating is slow, so most requests are only checked for their tokens and for how those decode."""
        examples = task.encode([self.to_record(task, request) for request in requests], Split("predict", ""))
        wanted = [example["tokens/ids"].tolist() for example in examples.one_by_one()]
        prompts, _ = self.encode_prompts(task, tf.constant([text for (text,) in requests]))
        tokens = padded(task.encoder, prompts)
        ids = tf.ragged.boolean_mask(tokens["input_ids"], tokens["attention_mask"] > 0)
        texts = self.detokenizer(ids).numpy()
        for (text,), own, decoded, theirs in zip(requests, ids.to_list(), texts, wanted, strict=True):
            if own != theirs:
                raise Mismatch("token ids differ from predict's", text)
            if decoded.decode() != task.encoder.decode(theirs):
                raise Mismatch("decoding differs from the Hugging Face tokenizer's", text)
        return [(text,) for text in _GENERATED]

    def __call__(self, task: Any, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        prompts, is_cut = self.encode_prompts(task, text)
        generated = task.serve(model, batch_of(task.encoder, prompts))["generated"]
        search = task.search
        was_forced = (generated[:, -1] >= 0) & bool(search.forced_last_ids)
        has_ended = tf.reduce_any(among(generated, search.end_ids), 1) & ~was_forced
        ids = tf.ragged.boolean_mask(generated, generated >= 0)
        is_end = among(ids.values, tuple(task.unwritten_end_ids))
        answer = self.detokenizer(strings.keep(ids, ~(is_end & (strings.positions_from_end(ids) == 0))))
        return {"text": answer, "truncated": is_cut | ~has_ended}
