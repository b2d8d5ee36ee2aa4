"""Runs jobs as a user would, in this process or a new one, and reads what they leave."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import trainer
from trainer import storage
from trainer.config import Hardware
from trainer.jobs.job import Job
from trainer.jobs.placement import load_whole
from trainer.jobs.session import Session
from trainer.runtime.devices import connect

ROOT = Path(__file__).parents[2]


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip("the public data sets are not beside this checkout")
    return str(path)


def bindings(settings):
    def spelled(value):
        return value if isinstance(value, str) and value.startswith("@") else repr(value)

    return [f"{name.replace('_', '.', 1)}={spelled(value)}" for name, value in settings.items()]


def config(settings, **more):
    return trainer.load_config([], bindings(settings | more))


def session(settings, **more):
    job = Job(config(settings, **more), "train")
    return Session(job, connect(job.config.hardware), *job.datasets.for_training())


def micro_batches(session, feed):
    """The first replica's, as its gradient program gets them."""
    step = session.make_step(feed)
    used = range(step.micro_batches)
    return [tf.nest.map_structure(tf.constant, step.micro_batch(0, index)) for index in used]


def gradients(session, micro_batch):
    """An unsharded session's gradients by path, and its losses."""
    by_flat, losses = session.train_step.compute_gradients(micro_batch)
    found = {}
    for flat, gradient in by_flat.items():
        for parameter, piece in zip(flat.parameters, flat.split(gradient), strict=True):
            found[parameter.path] = tf.reshape(piece, parameter.shape)
    return found, losses


def draw_adapters(session):
    """An adapter's second matrix starts at zero, where it would hide the first one's gradient."""
    state = session.state()
    for name, weight in state.items():
        if name.startswith("weights/") and name.endswith("lora_b"):
            state[name] = np.random.default_rng(0).normal(0, 0.1, weight.shape)
    session.restore(state)


def loaded_model(job, precision="float32"):
    return load_whole(job, connect(Hardware(strategy="one_device", precision=precision)))[0]


def values_of(model):
    return {path: tf.convert_to_tensor(parameter).numpy() for path, parameter in model.parameters.items()}


def first_call(session, steps=1, rate_at=None):
    (prepared,) = session.calls([range(1, steps + 1)], rate_at)
    return prepared.call


class Output:
    """A job's folder, local or on gs://."""

    def __init__(self, folder):
        self.folder = str(folder)
        self.model = self.path("model")

    def path(self, name):
        return storage.join(self.folder, name)

    def json(self, name):
        return json.loads(storage.read_bytes(self.path(name)))

    def lines(self, name="metrics.jsonl"):
        return [json.loads(line) for line in storage.read_bytes(self.path(name)).splitlines()]

    def column(self, name):
        return [line[name] for line in self.lines()]

    @property
    def losses(self):
        return self.column("loss")

    @property
    def predictions(self):
        return self.lines("predictions.jsonl")

    @property
    def weights(self):
        return safetensors.numpy.load(storage.read_bytes(self.path("model/model.safetensors")))

    def checkpoints(self):
        from trainer.checkpoints.store import CheckpointStore

        return CheckpointStore(self.path("checkpoints"), keep=1)


def run(folder, settings, mode="train", **more):
    trainer.run(config(settings, Run_output_dir=str(folder), **more), mode)
    return Output(folder)


def command(folder, settings, mode="train", **more):
    flags = [f"--gin_param={each}" for each in bindings(settings | more | {"Run_output_dir": str(folder)})]
    return [sys.executable, "-m", "trainer", f"--mode={mode}", *flags]


def start(arguments, **environment):
    return subprocess.Popen(
        arguments,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_until(condition, processes, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_same_run(first, second, tolerance=1e-4):
    assert first.column("step") == second.column("step")
    assert first.column("learning_rate") == second.column("learning_rate")
    np.testing.assert_allclose(first.losses, second.losses, atol=tolerance, rtol=0)
    assert_same_weights(first.weights, second.weights, tolerance)


def assert_same_weights(ours, wanted, tolerance=1e-4):
    """Leaves out only the biases that a softmax ignores.

    Their true gradient is zero, so Adam scales their rounding noise up to whole steps.
    """
    assert ours.keys() == wanted.keys()
    for name, weight in ours.items():
        if name.endswith(("key.bias", "k_lin.bias", "k_proj.bias", "qa_outputs.bias")):
            continue
        expected = wanted[name]
        if name.endswith("c_attn.bias"):  # GPT-2 fuses the query, key and value biases, in that order.
            weight = weight.reshape(3, -1)[[0, 2]]
            expected = expected.reshape(3, -1)[[0, 2]]
        np.testing.assert_allclose(weight, expected, atol=tolerance, rtol=0, err_msg=name)
