"""GRPO's advantages and loss, as TRL computes them by default: the DAPO loss, with one update a rollout."""

from dataclasses import replace

import numpy as np
import tensorflow as tf

from trainer.layers.vocabulary_loss import Scoring

_EPSILON = 1e-4


def group_advantages(rewards: np.ndarray, group_size: int) -> np.ndarray:
    """A reward of NaN is left out of its group's mean and deviation, and has no advantage."""
    groups = np.ma.masked_invalid(rewards.reshape(-1, group_size))
    deviations = groups.std(1, ddof=1, keepdims=True)
    advantages = (groups - groups.mean(1, keepdims=True)) / (deviations + _EPSILON)
    return advantages.filled(0.0).reshape(-1)


def at_temperature(scoring: Scoring, temperature: float) -> Scoring:
    """Divides the logits by the temperature, so that the loss is of the policy that was sampled."""
    if temperature == 1:
        return scoring
    bias = None if scoring.bias is None else scoring.bias / temperature
    cap = scoring.cap and scoring.cap / temperature
    return replace(scoring, hidden=scoring.hidden / temperature, bias=bias, cap=cap)


def importance_ratios(log_probs: tf.Tensor) -> tf.Tensor:
    """These are all 1, since the sampled policy is the current one. So PPO's clipping would never act."""
    return tf.exp(log_probs - tf.stop_gradient(log_probs))


def kl_estimates(log_probs: tf.Tensor, reference_log_probs: tf.Tensor) -> tf.Tensor:
    """Schulman's k3 estimate of the divergence from the reference, at each token."""
    difference = reference_log_probs - log_probs
    return tf.math.expm1(difference) - difference
