"""One transformer layer: self-attention, optional cross-attention and a feed-forward network."""

import tensorflow as tf

from trainer.layers.attention import Attention, KeysValues, View
from trainer.layers.basic import ACTIVATIONS, Dense, Norm, project_together
from trainer.layers.noise import Noise
from trainer.layers.parameters import Part, Site
from trainer.layers.spec import BlockSpec


class FeedForward(Part):
    def __init__(self, site: Site, spec: BlockSpec) -> None:
        super().__init__(site)
        self.spec = spec
        bias, wide = spec.feed_forward_bias, spec.exceeds_float16 and site.dtype == "float16"
        self.gate = Dense(site.at("gate"), spec.width, spec.inner, bias) if spec.gated else None
        self.up = Dense(site.at("up"), spec.width, spec.inner, bias)
        self.down = Dense(site.at("down"), spec.inner, spec.width, bias, wide=wide)

    def call(self, hidden: tf.Tensor, *, noise: Noise) -> tf.Tensor:
        activate, dtype = ACTIVATIONS[self.spec.activation], self.down.product_type
        if self.gate is None:
            inner = tf.cast(activate(self.up(hidden)), dtype)
        else:
            gate, up = project_together([self.gate, self.up], hidden)
            inner = tf.cast(activate(gate), dtype) * tf.cast(up, dtype)
        return self.down(noise.drop(inner, self.spec.activation_dropout))


class Block(Part):
    """With `pre_norm` the residual stream grows with depth, so it stays in float32."""

    def __init__(self, site: Site, spec: BlockSpec) -> None:
        super().__init__(site)
        self.spec = spec

        def norm(name: str) -> Norm:
            return Norm(site.at(name), spec.width, spec.norm_epsilon, spec.centred_norm)

        self.attention, self.attention_norm = Attention(site.at("attention"), spec), norm("attention_norm")
        if spec.cross_attention:
            self.cross, self.cross_norm = Attention(site.at("cross"), spec), norm("cross_norm")
        self.feed_forward = FeedForward(site.at("feed_forward"), spec)
        self.feed_forward_norm = norm("feed_forward_norm")

    def call(
        self,
        hidden: tf.Tensor,
        *,
        view: View,
        noise: Noise,
        memory: KeysValues | None = None,
        memory_view: View | None = None,
        cache: KeysValues | None = None,
    ) -> tuple[tf.Tensor, KeysValues]:
        spec = self.spec

        def enter(norm: Norm) -> tf.Tensor:
            return norm(hidden) if spec.pre_norm else hidden

        def leave(norm: Norm, branch: tf.Tensor, site: str, dropout: float | None) -> tf.Tensor:
            total = tf.cast(hidden, tf.float32) + noise.at(site).drop(tf.cast(branch, tf.float32), dropout)
            return total if spec.pre_norm else norm(total)

        branch, seen = self.attention(
            enter(self.attention_norm), view=view, noise=noise.at("attention"), cache=cache
        )
        hidden = leave(self.attention_norm, branch, "attention_output", spec.attention_output_dropout)
        if memory is not None:
            branch, _ = self.cross(
                enter(self.cross_norm), view=memory_view, noise=noise.at("cross"), memory=memory
            )
            hidden = leave(self.cross_norm, branch, "cross_output", spec.attention_output_dropout)
        branch = self.feed_forward(enter(self.feed_forward_norm), noise=noise.at("activation"))
        return leave(self.feed_forward_norm, branch, "output", spec.output_dropout), seen
