"""The exported step, as far as it can be read without JAX."""

import re

import numpy as np
import pytest

from benchmarks.replay import export
from benchmarks.replay.folder import initial_value, read_manifest, read_program
from tests.support import jobs


@pytest.mark.slow
def test_the_manifest_names_each_argument_and_result(zoo, tmp_path):
    session = jobs.session(zoo.job(Hardware_xla=True, Model_recompute=True))
    export.export(session, tmp_path)
    ((name, program),) = read_manifest(tmp_path)["programs"].items()
    text = read_program(tmp_path, name)
    given, returned = re.search(r"@main\((.*)\) -> \((.*)\)", text).groups()
    assert given.count("tensor<") == len(program["arguments"])
    assert returned.count("tensor<") == len(program["results"])
    assert not re.search(r"(?<!stable)mhlo\.(copy|input_output_alias)", text)
    assert given.count("tf.aliasing_output") == len(set(program["results"]) & set(program["arguments"])) > 0
    # Without one a layer, the GPU's compiler undoes recomputation. Each shared buffer of weights has one too.
    shared = sum(not flat.keeps_shape for flat in session.store.flats)
    assert text.count("optimization_barrier ") == 2 + shared


@pytest.mark.slow
def test_a_replay_draws_the_sessions_own_weights(zoo, tmp_path):
    session = jobs.session(zoo.job(Hardware_xla=True, Model_random_weights=True, Run_seed=3))
    export.export(session, tmp_path)
    manifest = read_manifest(tmp_path)
    for name, value in session.optimizer.state.items():
        drawn = initial_value(manifest["variables"][name], manifest["seed"])
        np.testing.assert_array_equal(drawn, value, err_msg=name)
