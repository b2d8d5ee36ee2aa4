"""The one sequential part of the chunked delta rule: carrying the state from chunk to chunk.

Every tensor is float32, and starts with [chunks, rows, heads].
"""

from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


def _scan(step: Any, chunks: tuple[tf.Tensor, ...], keys: tf.Tensor, values: tf.Tensor, reverse: bool) -> Any:
    """Calls `step(state, *chunk)` from a state of zeros. Returns the state that each chunk was given."""
    count = tf.shape(keys)[0]
    # This is zeros, but XLA would make constant ones for all layers at once.
    zero = tf.minimum(tf.cast(tf.math.is_nan(values[0, 0, 0, 0, 0]), tf.float32), 0.0)
    shape = tf.TensorShape([*keys.shape[1:3], keys.shape[4], values.shape[4]])
    blank = tf.fill([count, tf.shape(keys)[1], *shape[1:]], zero)

    def body(turn: tf.Tensor, state: tf.Tensor, states: tf.TensorArray) -> tuple[Any, ...]:
        index = count - 1 - turn if reverse else turn
        after = step(state, *(tf.gather(each, index) for each in chunks))
        return turn + 1, tf.ensure_shape(after, shape), states.write(index, state)

    # With no second condition XLA knows the trip count, so the host need not wait for a GPU at each turn.
    start = (0, tf.ensure_shape(blank[0], shape), tf.TensorArray(tf.float32, count).unstack(blank))
    _, _, states = tf.while_loop(
        lambda *_: True, body, start, parallel_iterations=1, maximum_iterations=count
    )
    return tf.ensure_shape(states.stack(), [keys.shape[0], *shape])


@tf.custom_gradient
def states_before_chunks(values: tf.Tensor, erased: tf.Tensor, keys: tf.Tensor, decays: tf.Tensor) -> Any:
    """Runs `state = decay * state + keys^T (values - erased @ state)`, and gives each chunk's first state.

    TensorFlow's own gradient of a loop keeps lists, which cannot pass between a block's two programs.
    """

    def advance(state: tf.Tensor, value: Any, erase: Any, key: Any, decay: Any) -> tf.Tensor:
        return decay * state + tf.matmul(key, value - tf.matmul(erase, state), transpose_a=True)

    with record.stop_recording():
        states = _scan(advance, (values, erased, keys, decays), keys, values, reverse=False)

    def backward(d_states: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def retreat(d_after: tf.Tensor, d_state: Any, erase: Any, key: Any, decay: Any) -> tf.Tensor:
            return d_state + decay * d_after - tf.matmul(erase, tf.matmul(key, d_after), transpose_a=True)

        d_states = tf.ensure_shape(d_states, states.shape)
        d_afters = _scan(retreat, (d_states, erased, keys, decays), keys, d_states, reverse=True)
        d_values = tf.matmul(keys, d_afters)
        return (
            d_values,
            -tf.matmul(d_values, states, transpose_b=True),
            tf.matmul(values - tf.matmul(erased, states), d_afters, transpose_b=True),
            tf.reduce_sum(states * d_afters, [-2, -1], keepdims=True),
        )

    return states, backward
