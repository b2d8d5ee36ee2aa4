"""The sharded programs for TPUs and GPUs, as far as they can be built without one."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tests.engine.test_pod import scoring_operations, step_operations
from tests.support import jobs, pod
from trainer.jobs.job import Job
from trainer.jobs.session import Session
from trainer.kernels import launch
from trainer.kernels.compilation import Binary
from trainer.parallel.collectives import collectives_for
from trainer.runtime.devices import connect

TPU = {"name": "tpu", "kind": "TPU", "replicas": 2, "precision": "bfloat16"}


@pytest.mark.slow
@pytest.mark.parametrize("level", ["optimizer", "full"])
def test_the_real_tpu_strategy_traces_the_step_and_generation(zoo, level):
    settings = zoo.job("seq2seq", shallow=True, Data_eval=zoo.data("seq2seq", 11), Hardware_xla=None)
    job = Job(jobs.config(settings, Training_micro_batch_size=1, Hardware_sharding=level), "train")
    runtime = dataclasses.replace(
        connect(job.config.hardware), strategy=pod.tpu_strategy_that_only_traces(2), **TPU
    )
    session = Session(job, runtime, *job.datasets.for_training())
    before = session.state()
    for path, parameter in session.model.parameters.items():
        np.testing.assert_array_equal(before[f"weights/{path}"], session.weights.value(parameter))
    session.restore({name: array + 1 for name, array in before.items()})
    assert all((array == before[name] + 1).all() for name, array in session.state().items())

    step = step_operations(session)
    assert step.count("TPUReplicateMetadata") == 1
    assert step.count("XlaReduceScatter") == len(session.store.flats)
    scoring = scoring_operations(session)
    assert "CrossReplicaSum" in scoring
    assert not [name for name in (*step, *scoring) if name.startswith("Collective")]


def test_gpus_use_nccls_reduce_scatter():
    collectives = collectives_for(connect(jobs.config({"Hardware_cpu_replicas": 2}).hardware))
    collectives.on_gpus = True
    graph = tf.function(collectives.reduce_scatter).get_concrete_function(tf.TensorSpec([256])).graph
    (scatter,) = [each for each in graph.get_operations() if each.type.startswith("Collective")]
    assert (scatter.type, scatter.get_attr("communication_hint")) == ("CollectiveReduceScatterV2", b"nccl")
    assert graph.outputs[0].shape == [128]


def test_a_kernel_outside_the_compiled_blocks_is_compiled_alone(monkeypatch):
    monkeypatch.setattr(launch, "compiled", lambda variant: Binary("name", "ptx", 0, 0))

    def run(values):
        call = launch.Launch("norm", "forward", {"values": values}, {"out": launch.like(values)}, {}, (1, 1))
        return launch.XlaLauncher(90)(call)["out"]

    graph = tf.function(run).get_concrete_function(tf.TensorSpec([4])).graph.as_graph_def()
    (function,) = graph.library.function
    assert function.attr["_XlaMustCompile"].b
    assert "XlaCustomCallV2" in [node.op for node in function.node_def]
