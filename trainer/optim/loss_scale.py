"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero."""

import tensorflow as tf

INITIAL_SCALE = 2.0**15
LARGEST_SCALE = 2.0**24
GROWTH_INTERVAL = 2000


class LossScale:
    """Like PyTorch's GradScaler: halves on overflow, doubles after a stretch without. 1 unless `dynamic`."""

    def __init__(self, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.scale = tf.Variable(INITIAL_SCALE if dynamic else 1.0, trainable=False)
        self.quiet_steps = tf.Variable(0.0, trainable=False)

    @property
    def state(self) -> dict[str, tf.Variable]:
        return {"loss_scale/scale": self.scale, "loss_scale/quiet": self.quiet_steps} if self.dynamic else {}

    def reset(self) -> None:
        self.scale.assign(INITIAL_SCALE if self.dynamic else 1.0)
        self.quiet_steps.assign(0.0)

    def adjust(self, finite: tf.Tensor) -> None:
        if not self.dynamic:
            return
        quiet = tf.where(finite, self.quiet_steps + 1, 0.0)
        grows = quiet >= GROWTH_INTERVAL
        scale = self.scale * tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5)
        self.scale.assign(tf.clip_by_value(scale, 1.0, LARGEST_SCALE))
        self.quiet_steps.assign(tf.where(grows, 0.0, quiet))
