"""The update after the all-reduce: unscale, check finite, clip, apply."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from trainer import config
from trainer.optim.loss_scale import LossScale
from trainer.optim.rules import rule_for


class Updater:
    """Owns the optimizer's state. Every replica applies the same reduced gradients to its own copy."""

    FIGURES = ("grad_norm", "loss_scale", "skipped_in_a_row")

    def __init__(self, weights: Mapping[str, tf.Variable], settings: config.Optimizer, scaled: bool) -> None:
        self.weights, self.settings, self.rule = dict(weights), settings, rule_for(settings)
        self.moments = {
            path: {
                name: tf.Variable(tf.zeros(shape), trainable=False)
                for name, shape in self.rule.moment_shapes(tuple(weight.shape)).items()
            }
            for path, weight in weights.items()
        }
        self.loss_scale = LossScale(scaled)
        # int64, since TensorFlow keeps int32 variables on the host.
        self.applied = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.skipped_in_a_row = tf.Variable(0.0, trainable=False)

    @property
    def state(self) -> dict[str, tf.Variable]:
        """Everything that a checkpoint must hold, by its stored name."""
        state = {f"weights/{path}": weight for path, weight in self.weights.items()}
        for path, moments in self.moments.items():
            state |= {f"{name}/{path}": moment for name, moment in moments.items()}
        return state | {"applied": self.applied, "skipped": self.skipped_in_a_row} | self.loss_scale.state

    def apply(self, gradients: Sequence[tf.Tensor], learning_rate: tf.Tensor) -> dict[str, tf.Tensor]:
        """Updates the weights, or leaves them and the moments alone if a gradient is not finite."""
        scale = tf.identity(self.loss_scale.scale)
        factor = 1 / scale
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(tf.square(gradient * factor)) for gradient in gradients]))
        finite = tf.math.is_finite(norm)
        if self.settings.clip_norm:
            factor *= tf.minimum(self.settings.clip_norm / (norm + 1e-6), 1.0)
        count = tf.cast(self.applied + 1, tf.float32)

        for (path, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            moments = self.moments[path]
            old = {name: tf.convert_to_tensor(moment) for name, moment in moments.items()}
            direction, new = self.rule.direction(gradient * factor, old, count)
            # Biases and norms are the vectors, in every family; only matrices decay.
            kept = 1 - learning_rate * self.settings.weight_decay if weight.shape.rank > 1 else 1.0
            weight.assign(tf.where(finite, weight * kept - learning_rate * direction, weight))
            for name, moment in moments.items():
                moment.assign(tf.where(finite, new[name], old[name]))

        skipped = tf.where(finite, 0.0, self.skipped_in_a_row + 1)
        self.skipped_in_a_row.assign(skipped)
        self.applied.assign(self.applied + tf.cast(finite, tf.int64))
        self.loss_scale.adjust(finite)
        return dict(zip(self.FIGURES, (norm, scale, skipped), strict=True))
