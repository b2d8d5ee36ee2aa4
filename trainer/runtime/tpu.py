"""TPUs: this machine's chips, or a pod that this process drives over the network."""

import contextlib
import logging
import os
import time
from dataclasses import dataclass

import grpc
import tensorflow as tf

from trainer.config import Hardware
from trainer.errors import Interrupted, UserError
from trainer.runtime import catalogue, machine

logger = logging.getLogger("trainer")

POLL_SECONDS = 10.0
PROBE_SECONDS = 5.0
HOST_DEVICE = "/job:worker/replica:0/task:0/device:CPU:0"
_SMALLEST = "TPU v2"
_STOPPED = ("STOPPED", "STOPPING", "DELETING")


class Pod:
    """A TPU reached over the network: by its name in the Cloud TPU API, or by grpc:// addresses."""

    def __init__(self, name: str, hardware: Hardware) -> None:
        try:
            import googleapiclient.discovery  # noqa: F401
            import oauth2client.client  # noqa: F401
            from cloud_tpu_client import Client
        except ImportError as error:
            raise UserError(f"A TPU pod needs the {error.name} module. Run docker/setup-tpu.sh.") from error
        self.name = name
        self._hosts: list[str] = []
        self._connected = False
        self._arguments = {"tpu": name, "zone": hardware.tpu_zone, "project": hardware.tpu_project}
        try:
            self._client = Client(**self._arguments)
        except OSError as error:
            raise UserError(
                f'Outside Google Cloud, the TPU "{name}" needs Hardware.tpu_zone and Hardware.tpu_project.'
            ) from error

    def check_health(self) -> str | None:
        """Returns what is wrong with the TPU, or None if it is healthy. Raises if waiting cannot help."""
        try:
            state = self._client.state()
            health = self._client.health()
            healthy = not self._client.api_available() or (state, health) == ("READY", "HEALTHY")
            if healthy:
                self._hosts = [f"{at['ipAddress']}:{at['port']}" for at in self._client.network_endpoints()]
        except Exception as error:  # The three libraries involved share no base class of errors.
            failure = self._explain_api_error(error)
            # An outage of the API is no reason to stop a job whose hosts still answer.
            return self.find_silent_host() if self._connected else failure
        if state in ("PREEMPTED", "TERMINATED"):
            raise Interrupted(
                f'The TPU "{self.name}" was {state.lower()}. Create it again, then run the same command.'
            )
        if state in _STOPPED:
            raise Interrupted(
                f'The TPU "{self.name}" is {state.lower()}. Start it, then run the same command.'
            )
        return self.find_silent_host() if healthy else f"state {state}, health {health or 'unknown'}"

    def find_silent_host(self) -> str | None:
        """Names a host that fails a gRPC handshake. TensorFlow would wait for it for ever."""
        options = [("grpc.use_local_subchannel_pool", 1)]  # A new connection each time.
        with contextlib.ExitStack() as stack:
            channels = [stack.enter_context(grpc.insecure_channel(host, options)) for host in self._hosts]
            handshakes = [grpc.channel_ready_future(channel) for channel in channels]
            for handshake in handshakes:
                stack.callback(handshake.cancel)
            for host, handshake in zip(self._hosts, handshakes, strict=True):
                try:
                    handshake.result(PROBE_SECONDS)
                except grpc.FutureTimeoutError:
                    return f"no TensorFlow server answers at {host}"
        return None

    def _explain_api_error(self, error: Exception) -> str:
        # The client turns every failed request into a ValueError.
        cause = error.__context__ if isinstance(error, ValueError) and error.__context__ else error
        status = getattr(cause, "status_code", None)
        if status == 404:
            raise UserError(
                f'There is no TPU named "{self.name}". Check Hardware.tpu_name, Hardware.tpu_zone and '
                "Hardware.tpu_project against `gcloud compute tpus tpu-vm list`."
            ) from error
        if status in (400, 401, 403) or type(cause).__module__.startswith("oauth2client"):
            raise UserError(
                f'The Cloud TPU API refused to describe "{self.name}": {cause}\nThe job needs credentials '
                "with the role roles/tpu.viewer (`gcloud auth application-default login`)."
            ) from error
        return f"no answer from the Cloud TPU API: {cause}"

    def wait_until_healthy(self, minutes: float) -> None:
        # The client's own wait_for_healthy would wait out a TPU that is already preempted.
        deadline = time.monotonic() + 60 * minutes
        reported = None
        while problem := self.check_health():
            if time.monotonic() >= deadline:
                raise Interrupted(
                    f'The TPU "{self.name}" is not healthy after {minutes:g} minutes ({problem}). '
                    "Run the same command again, or raise Hardware.tpu_wait_minutes."
                )
            if problem != reported:
                logger.info('Waiting for the TPU "%s" (%s).', self.name, problem)
                reported = problem
            time.sleep(POLL_SECONDS)
        self._connected = True

    def resolver(self) -> tf.distribute.cluster_resolver.TPUClusterResolver:
        return tf.distribute.cluster_resolver.TPUClusterResolver(**self._arguments)

    def accelerator_type(self) -> str | None:
        return self._client.accelerator_type()


@dataclass(frozen=True)
class Tpu:
    strategy: tf.distribute.Strategy
    generation: str | None
    host_device: str | None = None
    pod: Pod | None = None

    @property
    def device_name(self) -> str:
        return f"TPU {self.generation}" if self.generation else "TPU"

    @property
    def memory_bytes(self) -> int:
        """The memory of one replica. If the generation is uncertain, the smallest candidate counts."""
        names = [catalogue.known_name(f"TPU {each}") for each in (self.generation or "").split("/")]
        sizes = [catalogue.DEVICES[name or _SMALLEST].memory_gib for name in names]
        return int(min(sizes) * 2**30)


def connect(hardware: Hardware) -> Tpu:
    name = machine.pod_name(hardware)
    chips = machine.local_tpu()
    if not name and not chips:
        raise UserError(
            "A TPU was asked for, but this machine has none. Run on a TPU VM, name a pod in "
            'Hardware.tpu_name, or set Hardware.strategy="auto".'
        )
    if not name and (unsupported := machine.unsupported_tpu()):
        raise UserError(f"{unsupported} Use one of those, or set Hardware.cpu_replicas=1 for the CPU.")
    if not machine.has_tpu_build():
        raise UserError("This TensorFlow has no TPU kernels. Install the TPU build with docker/setup-tpu.sh.")
    if not name:
        return Tpu(_start_local_chips(), _parse_generation(os.environ.get("TPU_ACCELERATOR_TYPE")) or chips)
    pod = Pod(name, hardware)
    pod.wait_until_healthy(hardware.tpu_wait_minutes)
    try:
        resolver = pod.resolver()
        tf.config.experimental_connect_to_cluster(resolver)
        return Tpu(_initialize_tpu(resolver), _parse_generation(pod.accelerator_type()), HOST_DEVICE, pod)
    except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError) as error:
        pod.check_health()  # Raises a better message if it has just been preempted.
        raise Interrupted(
            f'The connection to the TPU "{name}" broke as it started. Its hosts must run a pod runtime of '
            f"TensorFlow {tf.__version__}. ({_first_line(error)})"
        ) from error
    except (tf.errors.NotFoundError, tf.errors.UnknownError) as error:
        pod.check_health()
        raise UserError(
            f'TensorFlow found no TPU cores in "{name}". Its hosts must run a pod runtime of '
            f"TensorFlow {tf.__version__}, and no other job may hold them. ({_first_line(error)})"
        ) from error


def _start_local_chips() -> tf.distribute.Strategy:
    try:
        return _initialize_tpu(tf.distribute.cluster_resolver.TPUClusterResolver("local"))
    except tf.errors.OpError as error:  # libtpu reports a missing or busy device under several codes.
        if not machine.libtpu():
            raise UserError(
                "TensorFlow cannot start this machine's TPU, as libtpu is not installed. "
                "Run docker/setup-tpu.sh."
            ) from error
        raise UserError(
            f"TensorFlow cannot start this machine's TPU: {_first_line(error)}\n"
            "Check that no other process holds it, and that `ulimit -l` is unlimited. A container needs "
            "--privileged and --ulimit memlock=-1."
        ) from error


def _initialize_tpu(resolver: tf.distribute.cluster_resolver.TPUClusterResolver) -> tf.distribute.Strategy:
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def _first_line(error: tf.errors.OpError) -> str:
    return error.message.strip().partition("\n")[0]


def _parse_generation(accelerator_type: str | None) -> str | None:
    """Turns "v3-32" into "v3"."""
    return accelerator_type.split("-")[0].replace("v5litepod", "v5e") if accelerator_type else None
