"""One transformer layer: self-attention, optional cross-attention and an MLP."""

from dataclasses import dataclass

import tensorflow as tf

from trainer.kernels.norm.call import Branch, Normalisation
from trainer.layers.attention.masks import AttentionMask, KeysValues, LayerCache
from trainer.layers.dropout import DropoutRng
from trainer.layers.embedding import take_rows
from trainer.layers.linear import Linear, Product, fused_products
from trainer.layers.multihead_attention import Attention
from trainer.layers.norm import Norm
from trainer.layers.operations import PLAIN, Operations, Residual
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec


@dataclass(frozen=True)
class Context:
    """Everything that a block needs besides its hidden states."""

    mask: AttentionMask
    operations: Operations = PLAIN
    memory: KeysValues | None = None  # the encoder's keys and values, for cross-attention
    cross_mask: AttentionMask | None = None
    cache: LayerCache | None = None
    read: tf.Tensor | None = None  # indices of the only tokens whose output is needed; not with `memory`
    next_norm: Normalisation | None = None  # the next layer's pre-norm, fused with this one's last add


class MLP(Module):
    """A block's feed-forward layer, plain or gated (SwiGLU, GeGLU)."""

    def __init__(self, scope: Scope, spec: BlockSpec) -> None:
        super().__init__(scope)
        self.spec = spec
        bias = spec.feed_forward_bias
        wide = spec.exceeds_float16 and scope.dtype == "float16"
        if spec.joined_gate:
            self.inputs = [Linear(scope.at("gate_up"), spec.hidden_size, 2 * spec.intermediate_size, bias)]
        else:
            names = ["gate", "up"] if spec.gated else ["up"]
            self.inputs = [
                Linear(scope.at(name), spec.hidden_size, spec.intermediate_size, bias) for name in names
            ]
        self.down = Linear(scope.at("down"), spec.intermediate_size, spec.hidden_size, bias, wide=wide)

    def product(self, hidden: tf.Tensor, noise: DropoutRng, operations: Operations) -> Product:
        spec = self.spec
        products = fused_products(self.inputs, hidden, noise)
        if spec.joined_gate:
            products = products[0].halves()
        dropout = noise.dropout(spec.intermediate_size, spec.activation_dropout)
        inner = operations.activate(products, spec.activation, dropout, self.down.product_type)
        return self.down.product(inner, noise)


class Block(Module):
    """A pre-norm model's residual stream grows with depth, so it is kept in float32."""

    def __init__(self, scope: Scope, spec: BlockSpec) -> None:
        super().__init__(scope)
        self.spec = spec

        def norm(name: str) -> Norm:
            return Norm(scope.at(name), spec.hidden_size, spec.norm)

        self.attention = Attention(scope.at("attention"), spec)
        self.attention_norm = norm("attention_norm") if spec.entry_norm else None
        if spec.cross_attention:
            self.cross = Attention(scope.at("cross"), spec)
            self.cross_norm = norm("cross_norm")
        self.feed_forward = MLP(scope.at("feed_forward"), spec)
        self.feed_forward_norm = norm("feed_forward_norm")
        normed_branches = ("attention_output", "output") if spec.branch_norms else ()
        self.branch_norms = {name: norm(f"{name}_norm") for name in normed_branches}

    def run(self, residual: Residual, context: Context, noise: DropoutRng) -> tuple[Residual, KeysValues]:
        """Returns the layer's output, and its self-attention's keys and values for the KV cache."""
        spec = self.spec
        operations = context.operations
        stream = residual.stream
        mixed, keys_values = self.attention(
            self._attention_input(residual, operations),
            attention_mask=context.mask,
            noise=noise.at("attention"),
            operations=operations,
            cache=context.cache,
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
                memory=context.memory,
            )
            product = self.cross.out.product(mixed, noise)
            residual = join(residual.stream, product, "cross_output", spec.attention_output_dropout)
        product = self.feed_forward.product(residual.normed, noise.at("activation"), operations)
        return join(residual.stream, product, "output", spec.output_dropout), keys_values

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
