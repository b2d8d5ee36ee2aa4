"""One tiny job for the tests that break runs, and what such a run must end with."""

import struct

import numpy as np
from tensorboard.compat.proto import event_pb2

from tests.support import jobs
from trainer import storage

STEPS = 10


def job(zoo):
    """Three steps an epoch, with dropout. The warm-up lasts into the third epoch."""
    return zoo.job(
        Model_name=zoo.model(num_hidden_layers=1),
        Model_dropout=0.2,
        Data_eval=zoo.data(rows=11),
        Training_steps=STEPS,
        Optimizer_warmup=0.7,
        Checkpoints_every_steps=2,
    )


def tensorboard_losses(output):
    """Every (step, loss) in the event files, with none of the purging that TensorBoard would do."""
    found = []
    for name in storage.list_files(output.path("tensorboard")):
        data = storage.read_bytes(output.path(f"tensorboard/{name}"))
        while data:
            end = 12 + struct.unpack_from("<Q", data)[0]
            event, data = event_pb2.Event.FromString(data[12:end]), data[end + 4 :]
            found += [(event.step, each.simple_value) for each in event.summary.value if each.tag == "loss"]
    return found


def assert_unbroken(folder, unbroken, tolerance=0.0):
    """By default to the last bit, which holds as long as the layout stays the same."""
    output = jobs.Output(folder)
    jobs.assert_same_run(output, unbroken, tolerance)
    steps, losses = zip(*tensorboard_losses(output), strict=True)
    assert list(steps) == unbroken.column("step")
    np.testing.assert_array_equal(losses, np.float32(output.losses))
    scores, wanted = output.json("eval.json"), unbroken.json("eval.json")
    assert abs(scores.pop("loss") - wanted.pop("loss")) <= tolerance
    assert scores == wanted
    assert output.json("status.json")["state"] == "finished"
