"""AdamW and Adafactor, as pure update rules for one weight. `Optimizer` stores their results."""

import tensorflow as tf

from trainer import config

Moments = dict[str, tf.Tensor]


class AdamW:
    """Matches torch.optim.AdamW."""

    def __init__(self, settings: config.Optimizer) -> None:
        self.beta1 = settings.beta1
        self.beta2 = settings.beta2
        self.epsilon = settings.epsilon

    def moment_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"mean": shape, "square": shape}

    def direction(self, gradient: tf.Tensor, moments: Moments, count: tf.Tensor) -> tuple[tf.Tensor, Moments]:
        """Returns the update per unit of learning rate, and the new moments. `count` starts at 1."""
        mean = self.beta1 * moments["mean"] + (1 - self.beta1) * gradient
        square = self.beta2 * moments["square"] + (1 - self.beta2) * tf.square(gradient)
        mean_share = _warmed(self.beta1, count)
        square_share = _warmed(self.beta2, count)
        spread = tf.sqrt(square) * tf.math.rsqrt(square_share) + self.epsilon
        return mean * (1 / mean_share) / spread, {"mean": mean, "square": square}

    def kernel_scalars(self, count: tf.Tensor, rate: tf.Tensor, finite: tf.Tensor) -> dict[str, tf.Tensor]:
        """The scalars for `apply_in_place`, with bias correction folded in. Neutral unless `finite`."""
        root = tf.sqrt(_warmed(self.beta2, count))
        return {
            "beta1_power": tf.constant(0.0),
            "beta2_power": tf.constant(0.0),
            "beta1": tf.where(finite, float(self.beta1), 1.0),
            "beta2": tf.where(finite, float(self.beta2), 1.0),
            "lr": tf.where(finite, rate * root / _warmed(self.beta1, count), 0.0),
            "epsilon": tf.where(finite, self.epsilon * root, 1.0),
        }

    def apply_in_place(
        self, weight: tf.Variable, gradient: tf.Tensor, moments: Moments, scalars: dict[str, tf.Tensor]
    ) -> tf.Operation:
        """Applies `direction` with TensorFlow's fused Adam op, for steps that XLA does not compile."""
        handles = {"var": weight.handle, "m": moments["mean"].handle, "v": moments["square"].handle}
        return tf.raw_ops.ResourceApplyAdam(grad=gradient, **handles, **scalars)


def _warmed(beta: float, count: tf.Tensor) -> tf.Tensor:
    # 1 - beta**count, without the cancellation that costs float32 three digits at beta = 0.999.
    return -tf.math.expm1(count * tf.math.log1p(beta - 1.0))


class Adafactor:
    """Matches transformers' Adafactor without relative steps, parameter scaling or momentum."""

    def moment_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        if len(shape) < 2:
            return {"square": shape}
        return {"rows": shape[:-1], "columns": shape[:-2] + shape[-1:]}

    def direction(self, gradient: tf.Tensor, moments: Moments, count: tf.Tensor) -> tuple[tf.Tensor, Moments]:
        fresh = count**-0.8
        square = tf.square(gradient) + 1e-30
        if "square" in moments:
            moments = {"square": (1 - fresh) * moments["square"] + fresh * square}
            direction = gradient * tf.math.rsqrt(moments["square"])
        else:
            rows = (1 - fresh) * moments["rows"] + fresh * tf.reduce_mean(square, -1)
            columns = (1 - fresh) * moments["columns"] + fresh * tf.reduce_mean(square, -2)
            row_factor = tf.math.rsqrt(rows / tf.reduce_mean(rows, -1, keepdims=True))
            direction = gradient * row_factor[..., None] * tf.math.rsqrt(columns)[..., None, :]
            moments = {"rows": rows, "columns": columns}
        return direction / tf.maximum(tf.sqrt(tf.reduce_mean(tf.square(direction))), 1.0), moments


def rule_for(settings: config.Optimizer) -> AdamW | Adafactor:
    return AdamW(settings) if settings.name == "adamw" else Adafactor()
