"""Weights of any shapes come back from their flat buffers, at any level and on any number of replicas."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import jobs
from trainer import UserError
from trainer.layers.parameters import Parameter
from trainer.parallel import flat_params
from trainer.parallel.flat_params import flatten_parameters


def random_parameters(rng):
    parameters = []
    for index in range(rng.integers(1, 30)):
        path = f"{rng.choice(['body.blocks.0.', 'body.blocks.10.', 'decoder.blocks.0.', 'heads.'])}w{index}"
        shape = tuple(int(size) for size in rng.integers(1, 40, rng.integers(1, 3)))
        used_as = str(rng.choice(["float32", "bfloat16"]))
        parameters.append(Parameter(path, shape, trains=bool(rng.integers(2)), std=1.0, used_as=used_as))
    return parameters


@pytest.mark.parametrize("level", ["none", "optimizer", "full"])
@pytest.mark.parametrize("seed", range(10))
def test_every_weight_is_in_one_buffer_of_its_own_kind(seed, level, monkeypatch):
    monkeypatch.setattr(flat_params, "MOST_VALUES", 1000)
    rng = np.random.default_rng(seed)
    parameters = random_parameters(rng)
    replicas = int(rng.integers(2, 13))
    found = []
    for flat in flatten_parameters(parameters, level, replicas):
        assert flat.is_sharded == (level == "full" or (level == "optimizer" and flat.trains))
        assert len(flat.parameters) == 1 or sum(each.size for each in flat.parameters) <= 1000
        whole = flat.join_on_host(lambda parameter: parameter.draw(seed))
        assert whole.size == np.prod(flat.shard_shape) * (replicas if flat.is_sharded else 1)
        pieces = flat.split(whole)
        np.testing.assert_array_equal(flat.join(pieces), whole)
        on_host = flat.split_on_host(whole)
        for parameter, piece in zip(flat.parameters, pieces, strict=True):
            np.testing.assert_array_equal(np.reshape(piece, parameter.shape), parameter.draw(seed))
            np.testing.assert_array_equal(on_host[parameter.path], parameter.draw(seed), strict=True)
            assert (parameter.trains, parameter.used_as) == (flat.trains, flat.gathered_as)
            assert (len(parameter.shape) > 1) == flat.holds_matrices
            if level == "full":
                assert parameter.path.startswith(flat.block or "heads.")
            found.append(parameter.path)
    assert sorted(found) == sorted(parameter.path for parameter in parameters)


def test_a_deeper_model_has_no_more_variables(zoo):
    counts = []
    for layers in (2, 12):
        model = zoo.model(num_hidden_layers=layers)
        counts.append(
            len(jobs.session(zoo.job(Model_name=model, Hardware_precision="float16")).optimizer.state)
        )
    assert counts[0] == counts[1] < 30


def test_a_large_frozen_matrix_is_not_copied_out_of_a_shared_buffer():
    base = [
        Parameter(f"body.blocks.{n}.w", (512, 512), "bfloat16", False, used_as="bfloat16") for n in range(3)
    ]
    assert [flat.shape for flat in flatten_parameters(base)] == [(512, 512)] * 3


def test_a_weight_that_was_not_gathered_is_never_read():
    with pytest.raises(UserError, match="body.words.weight is sharded"):
        tf.convert_to_tensor(Parameter("body.words.weight", (2, 2)))
