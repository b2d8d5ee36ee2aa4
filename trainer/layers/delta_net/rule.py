"""The gated delta rule (Yang et al., 2024), for one token and in its chunked form. All is float32.

Each head has a [key_dim, value_dim] state. A token decays it, and then moves the value that it holds for
the token's key towards the token's own value. The output is what the state holds for the query.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from trainer.layers.delta_net.scan import states_before_chunks

CHUNK_LENGTH = 64


class DeltaInputs(NamedTuple):
    """Each is [rows, length, heads, features]. The last two have one feature."""

    queries: tf.Tensor
    keys: tf.Tensor
    values: tf.Tensor
    log_decays: tf.Tensor
    rates: tf.Tensor  # the paper's beta: how far the held value moves


def step_delta_rule(token: DeltaInputs, state: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the output of rows of one token, and the new [rows, heads, key_dim, value_dim] state."""
    query, key, value, log_decay, rate = (each[:, 0, :, None] for each in token)
    state *= tf.exp(log_decay)
    state += tf.matmul(key, rate * (value - tf.matmul(key, state)), transpose_a=True)
    return tf.matmul(query, state)[:, None, :, 0], state


def _into_chunks(tensor: tf.Tensor) -> tf.Tensor:
    """To [chunks, rows, heads, CHUNK_LENGTH, features]. Padding has a rate of 0, so it changes no state."""
    rows, length = tf.unstack(tf.shape(tensor)[:2], 2)
    padded = tf.pad(tensor, [[0, 0], [0, -length % CHUNK_LENGTH], [0, 0], [0, 0]])
    shape = [rows, -1, CHUNK_LENGTH, *tensor.shape[2:]]
    return tf.transpose(tf.reshape(padded, shape), [1, 0, 3, 2, 4])


def chunked_delta_rule(inputs: DeltaInputs, starts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the outputs and each row's last state. The state is zeros again wherever `starts` is true."""
    queries, keys, values, log_decays, rates = map(_into_chunks, inputs)
    # Within a chunk, examples are numbered from 0 for the one that began before it.
    examples = tf.cumsum(_into_chunks(tf.cast(starts, tf.int32)[..., None, None]), -2)
    is_earlier = np.tri(CHUNK_LENGTH, dtype=bool)
    sees = (examples == tf.linalg.matrix_transpose(examples)) & is_earlier
    # A cumulative sum along the whole chunk would let one example's rounding into the next.
    totals = tf.reduce_sum(tf.where(sees, tf.linalg.matrix_transpose(log_decays), 0.0), -1, keepdims=True)
    between = tf.exp(tf.where(sees, totals - tf.linalg.matrix_transpose(totals), -np.inf))
    since_chunk = tf.exp(tf.where(examples == 0, totals, -np.inf))

    # Each token's write depends on the earlier ones in its chunk, which is a triangular system.
    overlaps = rates * tf.matmul(keys, keys, transpose_b=True) * between
    identity = tf.eye(CHUNK_LENGTH)
    system = tf.where(np.tri(CHUNK_LENGTH, k=-1, dtype=bool), overlaps, identity)
    solved = tf.linalg.triangular_solve(system, tf.concat([rates * values, rates * since_chunk * keys], -1))
    own_values, erased = tf.split(solved, [values.shape[-1], keys.shape[-1]], -1)

    keys_at_end = keys * between[..., -1, :, None]
    decays = since_chunk[..., -1:, :]
    states = states_before_chunks(own_values, erased, keys_at_end, decays)
    written = own_values - tf.matmul(erased, states)
    scores = tf.matmul(queries, keys, transpose_b=True) * between
    outputs = tf.matmul(queries * since_chunk, states) + tf.matmul(scores, written)
    last = decays[-1] * states[-1] + tf.matmul(keys_at_end[-1], written[-1], transpose_a=True)

    rows, length = tf.unstack(tf.shape(starts), 2)
    by_token = tf.reshape(tf.transpose(outputs, [1, 0, 3, 2, 4]), [rows, -1, *inputs.values.shape[2:]])
    return by_token[:, :length], last
