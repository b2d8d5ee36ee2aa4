"""One transformer layer: self-attention, optional cross-attention and an MLP."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.kernels.norm.call import Branch, Normalisation
from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache
from trainer.layers.delta_net.layer import GatedDeltaNet
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import take_rows
from trainer.layers.linear import Product
from trainer.layers.mlp import MLP
from trainer.layers.moe.layer import MixtureOfExperts
from trainer.layers.multihead_attention import Attention
from trainer.layers.norm import Norm
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Module, Scope
from trainer.layers.per_layer_embeddings import LayerInputBranch
from trainer.layers.spec import BlockSpec


@dataclass(frozen=True)
class Context:
    """Everything that a block needs besides its hidden states."""

    mask: AttentionMask
    operations: Operations = PLAIN
    memory: KeysValues | None = None  # the encoder's keys and values, for cross-attention
    cross_mask: AttentionMask | None = None
    cache: LayerCache | None = None
    reused: KeysValues | None = None  # an earlier layer's keys and values, if this one has none
    is_real: tf.Tensor | None = None  # 1 or 0 for each token, if the router's choices are to be summed
    layer_input: tf.Tensor | None = None  # this layer's part of the per-layer embeddings
    read: tf.Tensor | None = None  # indices of the only tokens whose output is needed; not with `memory`
    next_norm: Normalisation | None = None  # the next layer's pre-norm, fused with this one's last add


@dataclass(frozen=True)
class BlockOutput:
    residual: Residual
    keys_values: KeysValues | None  # its self-attention's, for the KV cache or for later layers
    routing: tf.Tensor | None  # its router's sums, if the context asks for them


class Block(Module):
    """A pre-norm model's residual stream grows with depth, so it is kept in float32."""

    def __init__(self, scope: Scope, spec: BlockSpec) -> None:
        super().__init__(scope)
        self.spec = spec

        def norm(name: str) -> Norm:
            return Norm(scope.at(name), spec.hidden_size, spec.norm)

        self.attention: Attention | GatedDeltaNet = (
            GatedDeltaNet(scope.at("delta_net"), spec)
            if spec.delta_net
            else Attention(scope.at("attention"), spec)
        )
        self.attention_norm = norm("attention_norm") if spec.entry_norm else None
        if spec.cross_attention:
            self.cross = Attention(scope.at("cross"), spec)
            self.cross_norm = norm("cross_norm")
        self.feed_forward = (MixtureOfExperts if spec.experts else MLP)(scope.at("feed_forward"), spec)
        self.feed_forward_norm = norm("feed_forward_norm")
        normed_branches = ("attention_output", "output") if spec.branch_norms else ()
        self.branch_norms = {name: norm(f"{name}_norm") for name in normed_branches}
        if spec.layer_input_size:
            self.layer_input = LayerInputBranch(scope.at("layer_input"), spec)
        if spec.scales_output:
            self.output_scale = Module(scope.training(False)).add_parameter("output_scale", (1,), mean=1.0)

    def run(self, residual: Residual, context: Context, noise: DropoutRng) -> BlockOutput:
        spec = self.spec
        operations = context.operations
        stream = residual.stream
        mixed, keys_values = self.attention(
            self._attention_input(residual, operations),
            attention_mask=context.mask,
            noise=noise.at("attention"),
            cache=context.cache,
            **({} if spec.delta_net else {"operations": operations, "given": context.reused}),
        )
        if context.read is not None:
            stream = take_rows(stream, context.read)
            mixed = take_rows(mixed, context.read)
            noise = noise.taken(context.read)

        def join(stream: tf.Tensor, product: Product, name: str, rate: float | None) -> Residual:
            if name in self.branch_norms:
                by = self.branch_norms[name].normalisation
                product = Product(operations.normalise(product.biased(), by), None)
            branch = Branch(product.values, product.bias, noise.at(name).dropout(spec.hidden_size, rate))
            norm = self._norm_after(name, context)
            if norm is None:
                return Residual(operations.add(stream, branch))
            return operations.add_then_normalise(stream, branch, norm, keeps_sum=spec.pre_norm)

        product = self.attention.out.product(mixed, noise)
        residual = join(stream, product, "attention_output", spec.attention_output_dropout)
        if context.memory is not None:
            mixed, _ = self.cross(
                residual.normed,
                attention_mask=context.cross_mask,
                noise=noise.at("cross"),
                operations=operations,
                given=context.memory,
            )
            product = self.cross.out.product(mixed, noise)
            residual = join(residual.stream, product, "cross_output", spec.attention_output_dropout)
        inputs = (residual.normed, noise.at("activation"), operations)
        if isinstance(self.feed_forward, MLP):
            product, routing = self.feed_forward.product(*inputs), None
        else:
            product, routing = self.feed_forward.run(*inputs, context.is_real)
        residual = join(residual.stream, product, "output", spec.output_dropout)
        return BlockOutput(self._finish(residual, context, noise), keys_values, routing)

    def _finish(self, residual: Residual, context: Context, noise: DropoutRng) -> Residual:
        if (layer_input := context.layer_input) is not None:
            if context.read is not None:
                layer_input = take_rows(layer_input, context.read)
            residual = Residual(residual.stream + self.layer_input(residual.stream, layer_input, noise=noise))
        return Residual(residual.stream * self.output_scale) if self.spec.scales_output else residual

    def _attention_input(self, residual: Residual, operations: Operations) -> tf.Tensor:
        if not self.spec.pre_norm or self.attention_norm is None:
            return residual.stream
        if residual.normed is None:
            return operations.normalise(residual.stream, self.attention_norm.normalisation)
        return residual.normed

    def _norm_after(self, name: str, context: Context) -> Normalisation | None:
        """The norm that follows a residual add: the branch's own (post-norm) or the next one's (pre-norm)."""
        norms = {"attention_output": self.attention_norm}
        if context.memory is not None:
            norms["cross_output"] = self.cross_norm
        norms["output"] = self.feed_forward_norm
        if self.spec.pre_norm:
            if name == "output":
                return context.next_norm
            names = list(norms)
            name = names[names.index(name) + 1]
        norm = norms[name]
        return norm.normalisation if norm else None
