"""The dense feed-forward layer."""

import tensorflow as tf

from trainer.layers.dropout import DropoutRng
from trainer.layers.linear import Linear, Product, fused_products
from trainer.layers.operations import Operations
from trainer.layers.parameters import Module, Scope
from trainer.layers.spec import BlockSpec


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
