"""Generates text for a micro-batch, as one compilable program."""

import tensorflow as tf

from trainer.models.batch import Batch
from trainer.models.generation.beam_search import BeamSearch
from trainer.models.generation.continuous_batching import ContinuousBatching
from trainer.models.generation.decoder import Decoder
from trainer.models.generation.logits import GenerationConfig
from trainer.models.stack import Tokens
from trainer.models.transformer import Transformer


def generate(model: Transformer, batch: Batch, search: GenerationConfig) -> tf.Tensor:
    """Returns the [rows, max_new_tokens] new ids for unpacked prompts, padded with -1."""
    has_beams = search.beams > 1
    search = search.with_values_of(batch)
    decoder = Decoder(model, Tokens.of(batch, "tokens"), search)
    if has_beams:
        new = BeamSearch(decoder, search).run()
    else:
        new = ContinuousBatching(decoder, search, batch.generation_slots).run()
    return tf.ensure_shape(new, [batch.input_ids.shape[0], tf.get_static_value(search.max_new_tokens)])
