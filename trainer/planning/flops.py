"""Model FLOPs: the products that real tokens need, with no padding and no recomputation."""

from collections import Counter

import numpy as np

from trainer.data.examples import Examples
from trainer.layers.attention.masks import LayerType
from trainer.models.spec import StackSpec
from trainer.models.transformer import Transformer


def _count_pairs(lengths: np.ndarray, causal: bool, reach: int | None) -> float:
    """Counts the pairs of a query and a key that it attends to."""
    beyond = np.zeros_like(lengths) if reach is None else np.maximum(lengths - 1 - reach, 0)
    earlier = (lengths * (lengths - 1) - beyond * (beyond + 1)) / 2
    return (lengths + earlier * (1 if causal else 2)).sum()


def _count_layer(
    stack: StackSpec, layer_type: LayerType, lengths: np.ndarray, source: np.ndarray
) -> tuple[float, float]:
    """The forward multiply-adds with weights, and those that mix tokens."""
    block = layer_type.block or stack.block
    tokens = lengths.sum()
    features = (2 + block.gated) * block.intermediate_size
    if experts := block.experts:
        features = 3 * (experts.per_token * experts.size + experts.shared_size) + experts.count
    features += 2 * block.layer_input_size
    if net := block.delta_net:
        features += net.channels + 2 * net.value_features + 2 * net.value_heads
        # A token reads the state for its key and for its query, and writes to it.
        return tokens * block.hidden_size * features, 3 * tokens * net.key_dim * net.value_features
    queries = block.num_heads * block.head_dim
    keys = block.num_kv_heads * block.head_dim
    key_projections = 0 if block.reuses_keys_values else 2 - block.keys_as_values
    features += (2 + block.gated_attention) * queries + key_projections * keys
    weights = tokens * block.hidden_size * features
    scores = _count_pairs(lengths, stack.causal, layer_type.max_distance)
    if block.cross_attention:
        weights += 2 * block.hidden_size * (tokens * queries + source.sum() * keys)
        scores += (lengths * source).sum()
    return weights, 2 * queries * scores


class FlopCounter:
    """A multiply-add is two FLOPs. A product runs forward, backward, and once more if its weight trains."""

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.passes = 2 if model.tuning.lora else 3

    def _count_stack(self, stack: StackSpec, lengths: np.ndarray, source: np.ndarray) -> float:
        frozen = stack.layers - self.model.tuning.trained_layers(stack)
        kinds = Counter((stack.layer_type_of(layer), layer >= frozen) for layer in range(stack.layers))
        total = 0.0
        for (layer_type, trains), count in kinds.items():
            weights, mixing = _count_layer(stack, layer_type, lengths, source)
            total += count * (self.passes * weights + 3 * mixing if trains else weights + mixing)
        return 2 * total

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
