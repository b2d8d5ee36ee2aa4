"""Model FLOPs: the products that real tokens need, with no padding and no recomputation."""

import numpy as np

from trainer.data.examples import Examples
from trainer.models.spec import StackSpec
from trainer.models.transformer import Transformer


def _count_pairs(lengths: np.ndarray, causal: bool, reach: int | None) -> float:
    """Counts the pairs of a query and a key that it attends to."""
    beyond = np.zeros_like(lengths) if reach is None else np.maximum(lengths - 1 - reach, 0)
    earlier = (lengths * (lengths - 1) - beyond * (beyond + 1)) / 2
    return (lengths + earlier * (1 if causal else 2)).sum()


class FlopCounter:
    """A multiply-add is two FLOPs. A product runs forward, backward, and once more if its weight trains."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.passes = 2 if model.tuning.lora else 3

    def _count_stack(self, stack: StackSpec, lengths: np.ndarray, source: np.ndarray) -> float:
        block = stack.block
        queries = block.num_heads * block.head_dim
        keys = block.num_kv_heads * block.head_dim
        features = 2 * queries + 2 * keys + (2 + block.gated) * block.intermediate_size
        weights = lengths.sum() * block.hidden_size * features
        scores = np.mean(
            [_count_pairs(lengths, stack.causal, each.max_distance) for each in stack.layer_types]
        )
        if block.cross_attention:
            weights += 2 * block.hidden_size * (lengths.sum() * queries + source.sum() * keys)
            scores += (lengths * source).sum()
        trained = self.model.tuning.trained_layers(stack)
        attention = 2 * queries * scores
        return 2 * (
            trained * (self.passes * weights + 3 * attention)
            + (stack.layers - trained) * (weights + attention)
        )

    def __call__(self, examples: Examples) -> int:
        spec = self.model.spec
        tokens = examples.lengths["tokens"]
        if "body" in self.model.own:
            return 0
        total = self._count_stack(spec.body, tokens, tokens)
        targets = examples.lengths.get("targets") if spec.decoder_start_token_id is None else tokens
        if spec.decoder and targets is not None:
            total += self._count_stack(spec.decoder, targets, tokens)
        if language := spec.heads.get("language"):
            width = language.transform or self.model.hidden_size
            total += 2 * self.passes * examples.lengths["picks"].sum() * width * language.outputs
        return int(total)
