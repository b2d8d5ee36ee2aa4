import types

import numpy as np
import pytest
import tensorflow as tf

from tests.runtime.worker import tf_config
from trainer.config import Hardware
from trainer.errors import UserError
from trainer.runtime import devices, machine
from trainer.runtime.devices import connect
from trainer.runtime.host_collectives import BACKSTOP_SECONDS, HostCollectives
from trainer.runtime.peers import watching_peers
from trainer.runtime.precision import RangeNeed


@pytest.fixture(autouse=True)
def no_gpus(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])


def sum_of_ones(runtime, size):
    def replica():
        return tf.distribute.get_replica_context().all_reduce("sum", tf.ones(size), runtime.communication)

    result = tf.function(lambda: runtime.strategy.run(replica), autograph=False)()
    return runtime.strategy.experimental_local_results(result)[-1].numpy().tolist()


def test_one_process_connects_to_any_number_of_replicas_in_turn():
    for size, count in enumerate([4, 2, 1, 3, 2], start=1):
        runtime = connect(Hardware(cpu_replicas=count))
        assert (runtime.name, runtime.replicas) == ("mirrored" if count > 1 else "one_device", count)
        assert sum_of_ones(runtime, size) == [count] * size
    with pytest.raises(UserError, match="new process"):
        connect(Hardware(cpu_replicas=64))


def test_a_plain_machine(caplog):
    runtime = connect(Hardware(peer_timeout_seconds=7))
    assert (runtime.name, runtime.kind, runtime.precision) == ("one_device", "CPU", "float32")
    assert runtime.is_chief and runtime.memory_bytes is runtime.host_device is None
    assert runtime.communication.timeout_seconds == 7 + BACKSTOP_SECONDS
    assert runtime.hosts.all_gather_array(np.array([1, 2])).tolist() == [[1, 2]]
    assert connect(Hardware(precision="bfloat16")).precision == "bfloat16"
    assert not caplog.records


def test_without_peers_no_error_is_taken_for_a_lost_one():
    with pytest.raises(tf.errors.UnavailableError), watching_peers(connect(Hardware()), 1, print):
        raise tf.errors.UnavailableError(None, None, "a file system")


@pytest.mark.parametrize("cards, name", [(1, "one_device"), (2, "mirrored")])
def test_cards_are_chosen_over_the_cpu(monkeypatch, cards, name):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["card"] * cards)
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda card: {"device_name": "H100"})
    monkeypatch.setattr(devices, "_gpu_memory", lambda: 2**36)
    monkeypatch.setattr(devices, "_mirrored_strategy", lambda kind, count: tf.distribute.get_strategy())
    runtime = connect(Hardware())
    assert (runtime.name, runtime.kind, runtime.device_name) == (name, "GPU", "H100")
    assert (runtime.precision, runtime.memory_bytes) == ("float16", 2**36)
    assert connect(Hardware(cpu_replicas=1)).kind == "CPU"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own_cards", "others_oldest", "others_need", "precision"),
    [
        ([(9, 0), (8, 0)], 86, RangeNeed.NONE, "bfloat16"),
        ([(9, 0), (7, 5)], 86, RangeNeed.NONE, "float16"),
        ([(9, 0), (9, 0)], 75, RangeNeed.NONE, "float16"),
        ([(9, 0), (9, 0)], 70, RangeNeed.OVERFLOWS_FLOAT16, "float32"),
    ],
)
def test_the_oldest_card_of_any_worker_decides_on_bfloat16(
    monkeypatch, own_cards, others_oldest, others_need, precision
):
    strategy = types.SimpleNamespace(
        num_replicas_in_sync=4, extended=types.SimpleNamespace(worker_devices=own_cards)
    )
    other = [2, 2**36, others_oldest, others_need]
    monkeypatch.setenv("TF_CONFIG", tf_config([1, 2], 0)["TF_CONFIG"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: own_cards)
    monkeypatch.setattr(
        tf.config.experimental, "get_device_details", lambda card: {"compute_capability": card}
    )
    monkeypatch.setattr(devices, "_gpu_memory", lambda: 2**36)
    monkeypatch.setattr(devices.host_collectives, "join_cluster", lambda *_: strategy)
    monkeypatch.setattr(HostCollectives, "all_gather", lambda _, own: [own, other])
    assert connect(Hardware(), RangeNeed.STORED_IN_BFLOAT16).precision == precision
    assert tf.config.experimental.tensor_float_32_execution_enabled() == (precision != "float32")


@pytest.mark.parametrize(
    "hardware, message",
    [
        (Hardware(strategy="tpu"), "this machine has none"),
        (Hardware(tpu_name="pod"), "no TPU kernels"),
        (Hardware(strategy="mirrored"), "sees no GPU"),
        (Hardware(strategy="multi_worker"), "Set TF_CONFIG"),
        (Hardware(strategy="one_device", cpu_replicas=2), "Drop one"),
        (Hardware(strategy="tpu", cpu_replicas=2), "Drop one"),
    ],
)
def test_absent_hardware_is_refused(hardware, message):
    with pytest.raises(UserError, match=message):
        connect(hardware)


def test_an_unusable_card_gets_its_remedy(plug_in, caplog, monkeypatch):
    plug_in("0x10de", "0x2330")
    connect(Hardware())
    machine.NVIDIA_FILES[0].touch()
    connect(Hardware())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    connect(Hardware())
    no_driver, no_libraries = caplog.messages
    assert "Install the driver" in no_driver and "[gpu]" in no_libraries


def test_a_tpu_under_plain_tensorflow_gets_its_remedy(plug_in, caplog):
    plug_in("0x1ae0", "0x0042")  # Google's network card, which ordinary cloud machines have too.
    assert machine.local_tpu() is None
    plug_in("0x1ae0", "0x0063")
    assert connect(Hardware()).kind == "CPU"
    assert "TPU v5e" in caplog.text and "setup-tpu.sh" in caplog.text


def test_a_tpu_that_tensorflow_does_not_support_is_named(plug_in, caplog, monkeypatch):
    plug_in("0x1ae0", "0x0076")
    assert connect(Hardware()).kind == "CPU"
    assert "TPU7x, which TensorFlow does not support" in caplog.text and "setup-tpu.sh" not in caplog.text
    with pytest.raises(UserError, match="TPU7x"):
        connect(Hardware(strategy="tpu"))
    monkeypatch.setattr(machine, "has_tpu_build", lambda: True)
    with pytest.raises(UserError, match="TPU7x"):
        connect(Hardware())


@pytest.mark.parametrize("precision, highest", [("bfloat16", False), ("float32", True)])
def test_float32_asks_the_compiler_for_unrounded_products(precision, highest):
    connect(Hardware(precision=precision))
    product = tf.function(lambda matrix: matrix @ matrix, jit_compile=True, autograph=False)
    program = product.experimental_get_compiler_ir(tf.ones([2, 2]))(stage="hlo")
    assert ("operand_precision={highest,highest}" in program) == highest


def test_the_tpu_build_has_no_xla_for_the_cpu(tpu_build, caplog):
    assert connect(Hardware()).kind == "CPU"
    assert "this machine has no TPU" in caplog.text
    with pytest.raises(UserError, match="no XLA"):
        connect(Hardware(xla=True))
