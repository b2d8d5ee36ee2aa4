"""`serving_text` for a masked language model: the text with its masks filled in."""

import tensorflow as tf

from trainer.layers.dropout import DropoutRng
from trainer.models.transformer import Transformer
from trainer.serving.batches import batch_of, encode_texts
from trainer.serving.signature import Request, TextSignature
from trainer.serving.tokenizer import strings
from trainer.serving.tokenizer.detokenizer import Detokenizer
from trainer.serving.tokenizer.graph import GraphTokenizer
from trainer.tasks.masked_lm.task import MaskedLM


class MaskedLMSignature(TextSignature):
    def __init__(self, task: MaskedLM, tokenizer: GraphTokenizer) -> None:
        super().__init__(task, tokenizer)
        self.detokenizer = Detokenizer(task.encoder.tokenizer, skips_special=False)

    def probe_requests(self, task: MaskedLM, texts: list[str]) -> list[Request]:
        mask = task.encoder.tokenizer.mask_token
        return [(f"The {mask} {text} {mask}.",) for text in texts]

    def __call__(self, task: MaskedLM, model: Transformer, text: tf.Tensor) -> dict[str, tf.Tensor]:
        mask_token = task.encoder.tokenizer.mask_token
        text = task.served_prefix + text
        ids, _ = encode_texts(task.encoder, self.tokenizer, text, task.encoder.max_length)
        batch = batch_of(task.encoder, ids)
        is_mask = (batch.input_ids == task.encoder.tokenizer.mask_token_id) & (batch.example_indices >= 0)
        hidden = tf.boolean_mask(model(batch=batch, noise=DropoutRng()), tf.reshape(is_mask, [-1]))
        best = tf.argmax(model.heads["language"](hidden, noise=DropoutRng()), -1, tf.int32)
        one_a_row = tf.RaggedTensor.from_row_lengths(best, tf.ones_like(best, tf.int64))
        words = strings.python_strip(self.detokenizer(one_a_row))
        tokens = tf.RaggedTensor.from_row_lengths(words, tf.reduce_sum(tf.cast(is_mask, tf.int64), 1))

        pieces, is_mask_piece = strings.alternate(strings.valid(text), strings.literal(mask_token))
        rows = pieces.value_rowids()
        number = strings.positions(pieces) // 2
        # A mask in the part of the text that was cut off stays as it is.
        is_filled = is_mask_piece & (number < tf.gather(tokens.row_lengths(), rows))
        indices = tf.where(is_filled, tf.gather(tokens.row_starts(), rows) + number + 1, 0)
        filled = tf.where(is_filled, tf.gather(tf.concat([[""], words], 0), indices), pieces.values)
        return {"text": strings.join(pieces.with_values(filled)), "tokens": tokens.to_tensor("")}
