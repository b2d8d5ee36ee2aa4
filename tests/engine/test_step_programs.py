"""How the step is cut into programs, and what it leaves out. None of it may change a result."""

import dataclasses
import weakref

import numpy as np
import pytest
import tensorflow as tf

from tests.support import jobs
from trainer.engine.packed import pack
from trainer.engine.stable_names import StablyNamed
from trainer.engine.train_step import TrainStep
from trainer.layers.dropout import DropoutRng
from trainer.parallel.buckets import Buckets
from trainer.parallel.collectives import Collectives
from trainer.runtime import compilation_cache
from trainer.tasks.classification.task import Classification
from trainer.tracing.gradient_registry import collect_models


@pytest.mark.slow
def test_one_replica_without_accumulation_runs_one_program(zoo, tmp_path, monkeypatch):
    settings = zoo.job(shallow=True, Model_dropout=0.2, Hardware_static_shapes=True)
    uncompiled = jobs.run(tmp_path / "uncompiled", settings)
    monkeypatch.setattr(TrainStep, "run", None)
    jobs.assert_same_run(jobs.run(tmp_path / "single", settings, Hardware_xla=True), uncompiled)


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_the_model_is_traced_as_often_for_four_replicas_as_for_one(zoo, monkeypatch, xla):
    forward = Classification.forward
    traces = []
    monkeypatch.setattr(Classification, "forward", lambda *given: traces.append(1) or forward(*given))
    for replicas in (1, 4):
        traces.clear()
        session = jobs.session(zoo.job(shallow=True, Hardware_cpu_replicas=replicas, Hardware_xla=xla))
        session.runner(jobs.first_call(session))
        assert len(traces) == 1
    # The shared graph must have updated each replica's own copy.
    for weight in session.optimizer.weights.values():
        for copy in weight.values[1:]:
            np.testing.assert_array_equal(copy, weight.values[0])
    assert [int(copy) for copy in session.optimizer.applied.values] == [1] * 4


@pytest.mark.parametrize("seed", range(10))
def test_buckets_give_every_gradient_back_and_keep_to_their_size(seed):
    rng = np.random.default_rng(seed)
    most = int(rng.choice([1, 8, 30, 1000]))
    gradients = [
        tf.constant(rng.normal(size=rng.integers(1, 6, rng.integers(3))), tf.float32) for _ in range(12)
    ]
    buckets = Buckets([tuple(each.shape) for each in gradients], most)
    packed = buckets.pack(gradients)
    assert [each.shape for each in packed] == buckets.shapes
    assert all(tf.size(each) <= most or any(each is alone for alone in gradients) for each in packed)
    for found, wanted in zip(buckets.unpack(packed), gradients, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.slow
def test_many_buckets_give_one_devices_run(zoo, tmp_path, monkeypatch):
    settings = zoo.job(shallow=True, Model_dropout=0.2)
    monkeypatch.setattr("trainer.parallel.buckets.BUCKET_VALUES", 300)
    spread = jobs.run(tmp_path / "two", settings, Hardware_cpu_replicas=2, Training_micro_batch_size=1)
    jobs.assert_same_run(spread, jobs.run(tmp_path / "one", settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "recompute"),
    [
        ("bert", "classification", False),
        ("albert", "classification", True),
        ("llama", "causal_lm", False),
        ("t5", "seq2seq", False),
    ],
)
def test_reading_a_few_positions_equals_taking_them_from_all(zoo, family, task, recompute):
    session = jobs.session(zoo.job(task, family, Model_dropout=0.3, Model_recompute=recompute))
    step = jobs.micro_batches(session, session.loader.load_batch(1))[0]
    batch = step.examples
    model = session.model
    noise = DropoutRng(step.dropout_key)
    read = tf.constant([3, 0, 1, 3])

    def with_gradients(vectors_of):
        with session.gatherer.unsharded([]) as sources, tf.GradientTape() as tape:
            weights = tf.nest.flatten(list(sources.values()))
            tape.watch(weights)
            vectors = vectors_of()
            total = tf.reduce_sum(tf.sin(vectors))
        gradients = tape.gradient(total, weights)
        return [vectors, *(tf.convert_to_tensor(each) for each in gradients if each is not None)]

    few = tf.function(lambda: with_gradients(lambda: model(batch=batch, noise=noise, read=read)))()
    taken = tf.function(lambda: with_gradients(lambda: tf.gather(model(batch=batch, noise=noise), read)))()
    for found, wanted in zip(few, taken, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
def test_a_cards_rehearsal_and_unrolled_accumulation_change_no_result(zoo, sharding, monkeypatch):
    """CPU replicas are told that they are GPUs, after their collectives have been chosen."""
    settings = zoo.job(shallow=True, Model_dropout=0.2, Data_pack=False, Hardware_precision="float16")
    settings |= {"Hardware_xla": True, "Hardware_static_shapes": True, "Training_micro_batch_size": 2}
    monkeypatch.setattr(compilation_cache, "cache_is_on", lambda: True)
    detach = Collectives.detached
    rehearsals = []
    monkeypatch.setattr(Collectives, "detached", lambda self: rehearsals.append(1) or detach(self))
    states = []
    for kind in ("CPU", "GPU"):
        session = jobs.session(settings, Hardware_cpu_replicas=2, Hardware_sharding=sharding)
        session.runtime = session.store.runtime = dataclasses.replace(session.runtime, kind=kind)
        session.set_plan(session.plan)
        session.optimizer.loss_scale.scale.assign(64.0)
        for prepared in session.calls([range(1, 2), range(2, 3)]):
            assert (prepared.call.micro_batches is None) == (kind == "GPU")
            session.runner(prepared.call)
        states.append(session.state())
    assert len(rehearsals) == 2 and states[0]["applied"] == 2
    for name, wanted in states[0].items():
        np.testing.assert_array_equal(states[1][name], wanted, err_msg=name)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_every_array_comes_back_from_the_one_buffer(seed, static):
    rng = np.random.default_rng(seed)
    rows, length, slots = rng.integers(1, 9, 3)
    arrays = {
        "tokens/ids": rng.integers(-(2**31), 2**31, (2, 3, rows, length), np.int32),
        "examples/labels": rng.normal(size=(2, 3, slots, 5)).astype(np.float32),
        "step/rate": np.full((2, 3), np.nan, np.float32),
    }
    packed = pack(arrays, 2, static).row((1, 2))
    for name, found in packed.unpack().items():
        np.testing.assert_array_equal(found, arrays[name][1, 2], strict=True)


def test_a_programs_name_depends_on_its_content_alone():
    def name_of(factor):
        inner = tf.function(lambda values: values * factor, jit_compile=True)
        outer = tf.function(lambda values: inner(values) + 1).get_concrete_function(tf.TensorSpec([2]))
        program = StablyNamed(outer)
        np.testing.assert_array_equal(program([tf.ones(2)])[0], [factor + 1] * 2)
        return program.name

    assert name_of(2.0) == name_of(2.0) != name_of(3.0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"Hardware_cpu_replicas": 2, "Hardware_sharding": "full"}], ids=str)
def test_a_finished_session_leaves_no_weights_behind(zoo, layout):
    session = jobs.session(zoo.job("causal_lm", shallow=True), **layout)
    session.runner(jobs.first_call(session))
    store = weakref.ref(session.store)
    del session
    collect_models()
    assert store() is None
