"""Weights of any shapes come back from their bundles, on any number of replicas."""

import numpy as np
import pytest
import tensorflow as tf

from trainer import UserError
from trainer.layers.parameters import Borrowed, Parameter
from trainer.sharding.bundles import bundles_of


def random_parameters(rng):
    parameters = []
    for index in range(rng.integers(1, 30)):
        path = f"{rng.choice(['body.blocks.0.', 'body.blocks.10.', 'decoder.blocks.0.', 'heads.'])}w{index}"
        shape = tuple(int(size) for size in rng.integers(1, 40, rng.integers(1, 3)))
        trains = bool(rng.integers(2))
        used_as = rng.choice(["float32", "bfloat16"])
        parameters.append(
            Parameter(path, Borrowed(path, shape, "float32", trains), trains, std=1.0, used_as=str(used_as))
        )
    return parameters


@pytest.mark.parametrize("seed", range(20))
def test_every_weight_is_in_one_bundle_of_its_own_kind(seed):
    rng = np.random.default_rng(seed)
    parameters = random_parameters(rng)
    replicas = int(rng.integers(2, 13))
    found = []
    for bundle in bundles_of(parameters, replicas):
        whole = bundle.join_on_host(lambda parameter: parameter.draw(seed))
        assert whole.shape == (replicas * bundle.part_size,)
        tensors = bundle.split(whole)
        np.testing.assert_array_equal(bundle.join(tensors), whole)
        for parameter, tensor in zip(bundle.parameters, tensors, strict=True):
            np.testing.assert_array_equal(tensor, parameter.draw(seed))
            assert (parameter.trains, parameter.used_as) == (bundle.trains, bundle.sent_as.name)
            assert (len(parameter.shape) > 1) == bundle.holds_matrices
            assert parameter.path.startswith(bundle.block or "heads.")
            found.append(parameter.path)
    assert sorted(found) == sorted(parameter.path for parameter in parameters)


def test_a_weight_that_was_not_gathered_is_never_read():
    with pytest.raises(UserError, match="body.words.weight is sharded"):
        tf.convert_to_tensor(Borrowed("body.words.weight", (2, 2), "float32", True))
