"""The update after the all-reduce: unscale, check finite, clip, apply."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer import config
from trainer.optim.loss_scale import LossScale
from trainer.optim.rules import AdamW, rule_for


class UpdateStats(NamedTuple):
    """What one update reports. These are tensors inside a graph, and numbers once the host has read them."""

    grad_norm: Any
    loss_scale: Any
    skipped_in_a_row: Any


def _scale_in_place(weight: tf.Variable, factor: tf.Tensor, spare: tf.Tensor) -> None:
    """Avoids a copy: while the variable holds `spare`, the product can overwrite the weight's buffer."""
    value = tf.raw_ops.ReadVariableOp(resource=weight.handle, dtype=weight.dtype)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=weight.handle, value=spare)]):
        tf.raw_ops.AssignVariableOp(resource=weight.handle, value=value * factor)


class Optimizer:
    """Owns the optimizer's state. Every replica applies reduced gradients to its own copy or shard.

    AdamW is elementwise, so it updates a flat buffer or a ZeRO shard like any weight, and the padding stays
    zero. `matrices` names the weights that decay. `new_moment` allocates a moment for a weight.
    """

    def __init__(
        self,
        weights: Mapping[str, tf.Variable],
        matrices: Container[str],
        settings: config.Optimizer,
        scaled: bool,
        new_moment: Callable[[str, tuple[int, ...]], tf.Variable],
    ) -> None:
        self.weights = dict(weights)
        self.matrices = matrices
        self.settings = settings
        self.rule = rule_for(settings)
        self.moments = {
            path: {
                name: new_moment(path, shape)
                for name, shape in self.rule.moment_shapes(tuple(weight.shape)).items()
            }
            for path, weight in weights.items()
        }
        self.loss_scale = LossScale(scaled)
        # int64, since TensorFlow keeps int32 variables on the host.
        self.applied = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.skipped_in_a_row = tf.Variable(0.0, trainable=False)

    @property
    def scalars(self) -> dict[str, tf.Variable]:
        """What a checkpoint must hold besides the weights and moments, by its stored name."""
        return {"applied": self.applied, "skipped": self.skipped_in_a_row} | self.loss_scale.state

    @property
    def state(self) -> dict[str, tf.Variable]:
        """Every variable that an update writes."""
        state = {f"weights/{path}": weight for path, weight in self.weights.items()}
        for path, moments in self.moments.items():
            state |= {f"{name}/{path}": moment for name, moment in moments.items()}
        return state | self.scalars

    def apply(
        self,
        gradients: Sequence[tf.Tensor],
        learning_rate: tf.Tensor,
        compiled: bool = True,
        squares: tf.Tensor | None = None,
    ) -> UpdateStats:
        """Updates the weights, or leaves them and the moments alone if a gradient is not finite.

        If some `gradients` are shards, `squares` must give the squared global norm, before unscaling.
        """
        scale = tf.identity(self.loss_scale.scale)
        if self.loss_scale.dynamic:
            gradients = [gradient * (1 / scale) for gradient in gradients]
        if squares is None:
            norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(gradient) for gradient in gradients]))
        else:
            norm = tf.sqrt(squares) / scale
        finite = tf.math.is_finite(norm)
        clip_norm = self.settings.clip_norm
        clipping = tf.minimum(clip_norm / (norm + 1e-6), 1.0) if clip_norm else tf.constant(1.0)
        count = tf.cast(self.applied + 1, tf.float32)
        if compiled or not isinstance(self.rule, AdamW):
            clipped = [gradient * clipping for gradient in gradients]
            self._apply_by_selection(clipped, learning_rate, count, finite)
        else:
            self._apply_in_place(self.rule, gradients, clipping, learning_rate, count, finite)

        skipped = tf.where(finite, 0.0, self.skipped_in_a_row + 1)
        self.skipped_in_a_row.assign(skipped)
        self.applied.assign(self.applied + tf.cast(finite, tf.int64))
        self.loss_scale.adjust(finite)
        return UpdateStats(norm, scale, skipped)

    def _decays(self, path: str) -> bool:
        """Only matrices decay. In every family, the vectors are the biases and norm weights."""
        return bool(self.settings.weight_decay) and path in self.matrices

    def _apply_by_selection(
        self, gradients: Sequence[tf.Tensor], rate: tf.Tensor, count: tf.Tensor, finite: tf.Tensor
    ) -> None:
        """Uses tf.where, not a branch, so that XLA fuses each update and never waits for the host."""
        kept = 1 - rate * self.settings.weight_decay
        for (path, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            moments = self.moments[path]
            old = {name: tf.convert_to_tensor(moment) for name, moment in moments.items()}
            direction, new = self.rule.direction(gradient, old, count)
            decayed = weight * kept if self._decays(path) else weight
            weight.assign(tf.where(finite, decayed - rate * direction, weight))
            for name, moment in moments.items():
                moment.assign(tf.where(finite, new[name], old[name]))

    def _apply_in_place(
        self,
        rule: AdamW,
        gradients: Sequence[tf.Tensor],
        clipping: tf.Tensor,
        rate: tf.Tensor,
        count: tf.Tensor,
        finite: tf.Tensor,
    ) -> None:
        """Uses the fused Adam op. A skipped step gets neutral factors, as a branch would double the graph."""
        clipping = tf.where(finite, clipping, 0.0)
        kept = tf.where(finite, 1 - rate * self.settings.weight_decay, 1.0)
        scalars = rule.kernel_scalars(count, rate, finite)
        previous: list[tf.Operation] = []
        for (path, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            # Update one weight at a time, so that it stays in the CPU's cache between its passes.
            with tf.control_dependencies(previous):
                clipped = tf.math.multiply_no_nan(gradient, clipping)
                if self._decays(path):
                    _scale_in_place(weight, kept, spare=clipped)
                previous = [rule.apply_in_place(weight, clipped, self.moments[path], scalars)]
