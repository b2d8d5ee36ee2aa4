"""The TPU's path without a TPU: trained on a pod's stand-in, and traced by the real TPUStrategy."""

import dataclasses
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tests.runtime.worker import free_ports
from tests.support import jobs, pod
from tests.support.forks import fork_server
from tests.support.traps import Trap
from tests.support.unbroken import assert_unbroken, job
from trainer.engine.packed import pack
from trainer.engine.runner import NO_REQUESTS
from trainer.engine.step import StepMetrics
from trainer.jobs.job import Job
from trainer.jobs.session import Session
from trainer.runtime.devices import connect

pytestmark = pytest.mark.slow


def test_a_pod_trains_stops_resumes_and_scores_like_one_device(zoo, tmp_path):
    settings = job(zoo) | {"Training_log_every": 4, "Training_eval_every": 8, "Checkpoints_every_steps": None}
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    coordinator, empty = tmp_path / "coordinator", tmp_path / "hosts"
    shutil.copytree(settings["Model_name"], coordinator / "start")
    empty.mkdir()
    on_pod = settings | {
        "Model_name": "start",
        "Data_train": Path(shutil.copy(settings["Data_train"], coordinator)).name,
        "Data_eval": Path(shutil.copy(settings["Data_eval"], coordinator)).name,
        "Hardware_tpu_name": ",".join(f"grpc://{address}" for address in addresses),
        "Hardware_precision": "float32",
        "Hardware_xla": None,
        "Training_steps_per_call": 3,
        "Training_micro_batch_size": 1,
    }
    environment = {"COORDINATOR_FOLDER": str(coordinator), "TRAINER_CACHE": "cache"}
    output = jobs.Output(coordinator / "run")

    with pod.start_hosts(addresses, empty) as hosts, fork_server() as forks:
        local = jobs.run(tmp_path / "local", settings)
        assert hosts.stdout.readline() == "ready\n"

        def start(trap=None, first=pod.coordinate, **more):
            return forks.start("run", on_pod, trap, environment, first=first, **more)

        start(Trap("step", 2, "SIGTERM")).assert_ends(75, "saved at step 3")
        resumed = start(first=pod.coordinate_with_little_memory, Training_micro_batch_size=2)
        resumed.assert_ends(0, "ran out of memory")
        status = output.json("status.json")
        assert (status["strategy"], status["replicas"], status["resumed_from"]) == ("tpu", 2, 3)
        assert_unbroken(output.folder, local, 1e-4)

        longer = start(Training_steps=100_000, Hardware_peer_timeout_seconds=5)
        longer.wait_until(lambda: "step 12/" in longer.output)
        hosts.kill()
        longer.assert_ends(75, "Run the same command again")
        assert output.json("status.json")["state"] == "preempted"


def operations(program, *arguments):
    graph = program.trace(*arguments).concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return [node.op for node in nodes]


def step_operations(session):
    """A TPU pads an input of unknown size, and compiles again when that grows. So none may be."""
    call = jobs.first_call(session, 2)
    strategy = session.runtime.strategy
    with mock.patch.object(strategy, "run", wraps=strategy.run) as run:
        requests = session.runner.on_devices(NO_REQUESTS)
        found = operations(session.runner.program, call.inputs, call.micro_batches, requests)
    given = tf.nest.flatten(strategy.experimental_local_results(run.call_args.args[1]))
    assert given and all(tensor.shape.is_fully_defined() for tensor in given)
    return found


def scoring_operations(session):
    _, (inputs, *_) = session.inference.prepare(1)
    return operations(session.inference.program, inputs)


@pytest.mark.parametrize("task", ["classification", "causal_lm"])
def test_the_real_tpu_strategy_traces_the_step_and_the_evaluation(zoo, task):
    settings = zoo.job(task, Data_eval=zoo.data(task, 11), Hardware_xla=None, Model_recompute=True)
    job = Job(jobs.config(settings, Training_micro_batch_size=1), "train")
    tpu = {"name": "tpu", "kind": "TPU", "replicas": 2, "precision": "bfloat16"}
    strategy = pod.tpu_strategy_that_only_traces(2)
    runtime = dataclasses.replace(connect(job.config.hardware), strategy=strategy, **tpu)
    session = Session(job, runtime, *job.datasets.for_training())
    before = session.state()
    session.restore({name: array + 1 for name, array in before.items()})
    assert all((array == before[name] + 1).all() for name, array in session.state().items())

    step = step_operations(session)
    assert step.count("TPUReplicateMetadata") == 1
    assert step.count("CrossReplicaSum") == len(session.optimizer.weights) + 1
    scoring = scoring_operations(session)
    assert scoring.count("TPUReplicateMetadata") == 1
    assert not {"PyFunc", "EagerPyFunc", "CollectiveReduceV2"} & {*step, *scoring}


@pytest.mark.parametrize("task", ["embedding", "preference", "causal_lm"])
def test_the_real_tpu_strategy_traces_the_jobs_that_span_a_step_or_have_a_frozen_model(zoo, task):
    teacher = zoo.model("llama", task, shallow=True) if task == "causal_lm" else None
    settings = zoo.job(task, shallow=True, Distillation_teacher=teacher, Hardware_precision="bfloat16")
    jobs.session(settings)  # which scores the reference, as a strategy that only traces cannot
    job = Job(jobs.config(settings, Training_micro_batch_size=1, Hardware_xla=None), "train")
    strategy = pod.tpu_strategy_that_only_traces(2)
    runtime = dataclasses.replace(
        connect(job.config.hardware), strategy=strategy, name="tpu", kind="TPU", replicas=2
    )
    session = Session(job, runtime, *job.datasets.for_training())
    step = step_operations(session)
    assert step.count("TPUReplicateMetadata") == 1
    assert step.count("CrossReplicaSum") == len(session.optimizer.weights) + 1 + (task == "embedding")
    assert not {"PyFunc", "EagerPyFunc", "CollectiveReduceV2"} & set(step)


def test_the_whole_replica_function_compiles_as_one_program(zoo):
    """As on a TPU, where XLA also gets the loop over micro-batches."""
    session = jobs.session(job(zoo), Hardware_static_shapes=True, Training_micro_batch_size=1)
    start = session.state()
    (wanted,) = session.runner(jobs.first_call(session)).read_metrics()
    session.restore(start)
    step = session.make_step(session.loader.load_batch(1))
    assert step.micro_batches > 1
    packed = pack(step.fields(), 2, static=True).row(0)

    @tf.function(jit_compile=True, autograph=False)
    def whole(words, count):
        return session.train_step.run(dataclasses.replace(packed, buffer=words), count, tf.zeros([2]))

    found = StepMetrics.from_row(step.loss_weights, whole(packed.buffer, tf.constant(step.micro_batches)))
    np.testing.assert_allclose(tf.nest.flatten(found), tf.nest.flatten(wanted), rtol=1e-5)
