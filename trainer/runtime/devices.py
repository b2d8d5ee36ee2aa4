"""Chooses the devices, the strategy and the precision."""

import dataclasses
import functools
import logging

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

from trainer.config import Hardware
from trainer.errors import Interrupted, UserError
from trainer.runtime import host_collectives, machine, tpu
from trainer.runtime.cluster import Cluster, find_cluster
from trainer.runtime.precision import RangeNeed, choose_precision
from trainer.tracing.gradient_registry import collect_models

logger = logging.getLogger("trainer")


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for compute capability 9.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runtime:
    strategy: tf.distribute.Strategy
    name: str
    kind: str
    device_name: str
    replicas: int  # Over all hosts.
    workers: int = 1  # Processes that run the trainer, so 1 for a pod.
    worker_index: int = 0
    precision: str
    memory_bytes: int | None  # Of one device.
    host_device: str | None = None  # For a pod, where the outer tf.function must run.
    communication: tf.distribute.experimental.CommunicationOptions
    pod: tpu.Pod | None = None
    capability: int = 0  # Of the oldest GPU of any worker: 90 for compute capability 9.0.
    precision_reason: str | None = None

    @property
    def is_chief(self) -> bool:
        return self.worker_index == 0

    @property
    def local_replicas(self) -> range:
        """The indices of the replicas that this process runs."""
        count = self.replicas // self.workers
        return range(self.worker_index * count, (self.worker_index + 1) * count)

    @property
    def local_devices(self) -> tuple[str, ...]:
        return self.strategy.extended.worker_devices

    @property
    def hosts(self) -> host_collectives.HostCollectives:
        """For exchanging values with the other workers."""
        timeout = self.communication.timeout_seconds
        return host_collectives.HostCollectives(self.worker_index, self.workers, timeout)


def connect(hardware: Hardware, need: RangeNeed = RangeNeed.NONE) -> Runtime:
    """`need` says whether the job's models need more range than float16 has, for "auto" precision."""
    # Grappler takes longer than the rest of start-up together, and XLA and oneDNN do their own rewriting.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    runtime = _connect_tpu(hardware) if machine.wants_tpu(hardware) else _on_cpus_or_gpus(hardware, need)
    if runtime.kind != "CPU":
        collect_models()  # The plan assumes that an earlier job's weights have been freed.
    # Left on, this rounds the factors of a float32 product to TF32 on a GPU, and to bfloat16 on a TPU.
    tf.config.experimental.enable_tensor_float_32_execution(runtime.precision != "float32")
    return runtime


def _on_cpus_or_gpus(hardware: Hardware, need: RangeNeed) -> Runtime:
    cluster = _choose_cluster(hardware)
    # Setting cpu_replicas asks for the CPU, even beside a card.
    gpus = [] if hardware.cpu_replicas else visible_cards()
    if not gpus and not hardware.cpu_replicas and (warning := machine.idle_accelerator_warning()):
        logger.warning(warning)
    kind, count = ("GPU", len(gpus)) if gpus else ("CPU", hardware.cpu_replicas or 1)
    communication = _communication_options(hardware, kind)
    if cluster:
        name = "multi_worker"
        strategy = host_collectives.join_cluster(cluster, len(gpus), communication)
    else:
        name, strategy = _choose_local_strategy(hardware, kind, count)
    capability = min((gpu.capability for gpu in gpus), default=0)
    precision = choose_precision(hardware, kind, capability, need)
    runtime = Runtime(
        strategy=strategy,
        name=name,
        kind=kind,
        device_name=gpus[0].name if gpus else "CPU",
        replicas=strategy.num_replicas_in_sync,
        workers=len(cluster.addresses) if cluster else 1,
        worker_index=cluster.index if cluster else 0,
        precision=precision.name,
        memory_bytes=_gpu_memory() if gpus else None,
        communication=communication,
        capability=capability,
        precision_reason=precision.reason,
    )
    if hardware.xla and not gpus and machine.has_tpu_build():
        raise UserError("Hardware.xla is True, but tensorflow-tpu has no XLA for CPUs. Leave it at None.")
    return _rendezvous(runtime, cluster, hardware, need) if cluster else runtime


def _connect_tpu(hardware: Hardware) -> Runtime:
    if hardware.cpu_replicas:
        raise UserError('Hardware.cpu_replicas asks for the CPU, but Hardware.strategy is "tpu". Drop one.')
    found = tpu.connect(hardware)
    if found.pod and hardware.precision == "float32":
        logger.warning(
            "A pod's hosts compile the step with their own settings, which round the factors of a "
            "float32 product to bfloat16. For true float32, run on one TPU host."
        )
    return Runtime(
        strategy=found.strategy,
        name="tpu",
        kind="TPU",
        device_name=found.device_name,
        replicas=found.strategy.num_replicas_in_sync,
        precision=choose_precision(hardware, "TPU", 0, RangeNeed.NONE).name,
        memory_bytes=found.memory_bytes,
        host_device=found.host_device,
        communication=_communication_options(hardware, "TPU"),
        pod=found.pod,
    )


def _choose_cluster(hardware: Hardware) -> Cluster | None:
    if hardware.strategy not in ("auto", "multi_worker"):
        return None
    cluster = find_cluster()
    if hardware.strategy == "auto" and not (cluster and len(cluster.addresses) > 1):
        return None
    if not cluster:
        raise UserError(
            'Hardware.strategy is "multi_worker", but no cluster is described. '
            "Set TF_CONFIG on every worker, or start several tasks with srun."
        )
    if (hardware.cpu_replicas or 1) > 1:
        raise UserError("Each CPU worker is one replica. Drop Hardware.cpu_replicas, or start more workers.")
    cluster.check_node_names()
    return cluster


def _rendezvous(runtime: Runtime, cluster: Cluster, hardware: Hardware, need: RangeNeed) -> Runtime:
    """Waits for every worker, checks that they are alike, and picks settings that suit the weakest card."""
    if runtime.workers > 1:
        logger.info("Worker %d of %d is waiting for the others.", runtime.worker_index, runtime.workers)
    gpus = len(runtime.strategy.extended.worker_devices) if runtime.kind == "GPU" else 0
    try:
        gathered = runtime.hosts.all_gather([gpus, runtime.memory_bytes or 0, runtime.capability, need])
    except tf.errors.OpError as error:
        limit = runtime.communication.timeout_seconds - host_collectives.BACKSTOP_SECONDS
        raise Interrupted(
            f"Not every worker joined within {limit:g} s "
            f"(Hardware.peer_timeout_seconds). Check that all have started and can reach "
            f"{', '.join(cluster.addresses)}."
        ) from error
    counts, memory, capabilities, needs = zip(*gathered, strict=True)
    if len(set(counts)) > 1:
        found = ", ".join(f"{address} has {n}" for address, n in zip(cluster.addresses, counts, strict=True))
        raise UserError(f"Every worker needs the same number of usable GPUs, but {found}.")
    capability = min(capabilities)
    precision = choose_precision(hardware, runtime.kind, capability, RangeNeed(max(needs)))
    return dataclasses.replace(
        runtime,
        # Each worker works out the layout alone, so all must plan for the same, smallest, card.
        memory_bytes=min(memory) or None,
        capability=capability,
        precision=precision.name,
        precision_reason=precision.reason,
    )


def _choose_local_strategy(hardware: Hardware, kind: str, count: int) -> tuple[str, tf.distribute.Strategy]:
    if hardware.strategy == "mirrored" and kind == "CPU" and not hardware.cpu_replicas:
        raise UserError(
            'Hardware.strategy is "mirrored", but TensorFlow sees no GPU. Check nvidia-smi and install '
            "the CUDA libraries (pip install '.[gpu]'), or set Hardware.cpu_replicas to mirror on the CPU."
        )
    if hardware.strategy == "one_device" and kind == "CPU" and count > 1:
        raise UserError(f'Hardware.cpu_replicas is {count}, but Hardware.strategy is "one_device". Drop one.')
    if hardware.strategy == "one_device" or (hardware.strategy == "auto" and count == 1):
        return "one_device", tf.distribute.OneDeviceStrategy(f"/device:{kind}:0")
    if kind == "CPU":
        _ensure_logical_cpus(count)
    return "mirrored", _mirrored_strategy(kind, count)


def _ensure_logical_cpus(count: int) -> None:
    cpu = tf.config.list_physical_devices("CPU")[0]
    present = len(tf.config.get_logical_device_configuration(cpu) or [cpu])
    if present >= count:
        return
    try:
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
    except RuntimeError as error:
        raise UserError(
            f"Hardware.cpu_replicas is {count}, but TensorFlow has already started in this process with "
            f"{present}, and cannot add more. Run the job in a new process."
        ) from error


@functools.cache
def _mirrored_strategy(kind: str, count: int) -> tf.distribute.Strategy:
    class MirroredStrategy(tf.distribute.MirroredStrategy):
        # Every strategy numbers its collectives from this base, and TensorFlow remembers the devices and
        # shapes of each number. So each set of devices gets one cached strategy, with a base of its own.
        _collective_key_base = 100 * count + 50 * (kind == "GPU")

    return MirroredStrategy([f"/device:{kind}:{index}" for index in range(count)])


def _communication_options(hardware: Hardware, kind: str) -> tf.distribute.experimental.CommunicationOptions:
    choices = tf.distribute.experimental.CommunicationImplementation
    return tf.distribute.experimental.CommunicationOptions(
        timeout_seconds=hardware.peer_timeout_seconds + host_collectives.BACKSTOP_SECONDS,
        # Between hosts, AUTO sends gradients through gRPC even when there are GPUs.
        implementation=choices.NCCL if kind == "GPU" else choices.AUTO,
    )


def visible_cards() -> list[Card]:
    """Lists the GPUs without allocating any of their memory."""
    cards = []
    for gpu in tf.config.get_visible_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpu)
        major, minor = details.get("compute_capability", (0, 0))
        cards.append(Card(details.get("device_name", "GPU"), 10 * major + minor))
    return cards


def _gpu_memory() -> int:
    """What TensorFlow's allocator may use on the smallest card. No public call reports it."""
    devices = device_lib.list_local_devices(context.context().config)
    return min(device.memory_limit for device in devices if device.device_type == "GPU")
