"""What `embedding` and `features` share: texts become vectors as a sentence-transformers checkpoint says."""

import dataclasses
from typing import Any

import tensorflow as tf
from tokenizers import normalizers

from trainer.config import Config
from trainer.errors import UserError, suggestion
from trainer.hub.pretrained import Pretrained
from trainer.hub.sentence_transformers.layers import open_layer_weights
from trainer.hub.sentence_transformers.modules import SentenceModules, read_sentence_modules
from trainer.hub.sentence_transformers.prompts import SIDES, choose_prompt, resolve_prompts
from trainer.layers.dropout import DropoutRng
from trainer.models import pooling
from trainer.models.batch import Batch
from trainer.models.transformer import Transformer
from trainer.tasks.base import Task
from trainer.tasks.embedding.settings import EmbeddingSettings
from trainer.tasks.parts import PretrainedHead, Serving, Setup
from trainer.tokenization.tokenizer import Tokenizer


def _add_lower_casing(backend: Any) -> None:
    """Adds lower-casing to the tokenizer itself, so that a SavedModel does it too."""
    is_sequence = isinstance(backend.normalizer, normalizers.Sequence)
    steps = list(backend.normalizer) if is_sequence else [backend.normalizer]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        kept = [step for step in steps if step is not None]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *kept])


class SentenceTask(Task, Setup, PretrainedHead, Serving):
    remedy = ""  # ends the message about a checkpoint with unsupported modules

    def __init__(self, config: Config, source: Pretrained) -> None:
        super().__init__(config, source)
        body = self.encoder.spec.body
        self.stored_modules = read_sentence_modules(source, body.block.hidden_size)
        modules = self.choose_modules(self.stored_modules)
        self._refuse_unsupported(modules)
        if modules.lower_case:
            _add_lower_casing(self.encoder.backend)
        if modules.max_length and config.data.max_length is None:
            # Prefer this length to an export's notes, which sentence-transformers does not update.
            length = min(modules.max_length, body.max_length or modules.max_length)
            self.encoder = Tokenizer(source, dataclasses.replace(config.data, max_length=length), length)
        modules = dataclasses.replace(modules, max_length=self.encoder.max_length)
        options = config.get(EmbeddingSettings)
        sides = (options.query_prompt, options.document_prompt)
        self.modules = resolve_prompts(modules, config.data.prefix, sides)
        self.served_prefix = self._find_prompt(options.prompt)
        for name, file in modules.weight_files.items():
            tensors = self.source.tensors | open_layer_weights(name, modules.layers[name], file)
            self.source = dataclasses.replace(self.source, tensors=tensors)

    def choose_modules(self, stored: SentenceModules) -> SentenceModules:
        """The checkpoint's modules, with whatever the task's settings change."""
        raise NotImplementedError

    def _refuse_unsupported(self, modules: SentenceModules) -> None:
        name = self.source.name
        if self.source.adapter_files:
            name += f" with the adapter {self.source.adapter_files[0]}"
        if modules.unsupported:
            raise UserError(
                f"{name} uses {' and '.join(modules.unsupported)} of sentence-transformers, which "
                f"{self.name} cannot follow. It follows a Transformer, its Pooling, and then Dense, "
                f"LayerNorm, Dropout and Normalize.{self.remedy}"
            )
        if modules.weight_files and self.config.model.keras_model:
            raise UserError(f"{name} has layers that were trained for its own body. Unset Model.keras_model.")

    def _find_prompt(self, name: str | None) -> str:
        prompts = self.modules.prompts
        if name is None:
            return self.default_prompt
        if name in SIDES and prompts:
            return choose_prompt(prompts, name)
        if name and name not in prompts:
            known = suggestion(name, prompts) if prompts else "Use Data.prefix."
            raise UserError(
                f"Embedding.prompt is {name!r}, but {self.source.name} has no such prompt. {known}"
            )
        return prompts.get(name, "")

    @property
    def default_prompt(self) -> str:
        return self.modules.prompts.get(self.modules.default_prompt or "", "")

    def encoding_settings(self) -> dict[str, Any]:
        modules = self.modules
        return {
            "prompts": modules.prompts,
            "default_prompt": modules.default_prompt,
            "served_prompt": self.served_prefix,
            "pools_prompt": modules.pools_prompt,
            "lower_case": modules.lower_case,
        }

    def count_unpooled(self, prompt: str) -> int:
        """How many of a text's first tokens the pooling leaves out, as sentence-transformers counts them."""
        if self.modules.pools_prompt or not prompt:
            return 0
        (encoding,) = self.encoder.encode_untruncated([prompt], special=True)
        ends_in_special = bool(encoding.ids) and encoding.ids[-1] in self.encoder.tokenizer.all_special_ids
        return len(encoding) - ends_in_special

    def pool(self, model: Transformer, hidden: tf.Tensor, batch: Batch, noise: DropoutRng) -> tf.Tensor:
        """Each text's float32 vector, from the [tokens, hidden_size] states of the batch."""
        unpooled = batch.get("examples/unpooled")
        if unpooled is None:
            unpooled = tf.fill(tf.shape(batch.first_token_indices), self.count_unpooled(self.served_prefix))
        parts = [pooling.pool(mode, hidden, batch, unpooled) for mode in self.modules.poolings]
        vectors = tf.concat(parts, -1)
        for layer in model.after_pooling:
            vectors = layer(vectors, noise=noise.over(batch.example_ids))
        return vectors
