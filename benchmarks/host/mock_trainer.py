"""`python -m trainer` on mock cards, for this tree's package or for a baseline's."""

import runpy
import types

from tests.mock_cuda import patches


def size_all_reduces_on_host() -> None:
    """A baseline may use tf.distribute's all-reduce, which works out each tensor's size on the card."""
    import tensorflow as tf
    from tensorflow.python.distribute import cross_device_utils

    def reduce_prod(shape: tf.Tensor) -> tf.Tensor:
        # A product of one element needs no kernel, and keeps the copies to the card and back.
        known = tf.get_static_value(shape)
        return tf.reduce_prod(shape if known is None else tf.constant([known.prod()], tf.int32))

    math_ops = vars(cross_device_utils.math_ops) | {"reduce_prod": reduce_prod}
    cross_device_utils.math_ops = types.SimpleNamespace(**math_ops)


if __name__ == "__main__":
    patches.apply(also=size_all_reduces_on_host)
    runpy.run_module("trainer", run_name="__main__")
