"""The real Cloud TPU client and resolver, against a fake of the TPU API on loopback.

Only the calls that need chips are replaced.
"""

import dataclasses
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import googleapiclient
import grpc
import pytest
import tensorflow as tf
from cloud_tpu_client import client
from oauth2client.client import AccessTokenCredentials, GoogleCredentials

from trainer.config import Hardware
from trainer.errors import Interrupted, UserError
from trainer.runtime import catalogue, machine, tpu
from trainer.runtime.devices import connect
from trainer.runtime.peers import watching_peers

POD = Hardware(tpu_name="pod", tpu_zone="zone", tpu_project="project", tpu_wait_minutes=0.2)
HEALTHY = {
    "state": "READY",
    "health": "HEALTHY",
    "acceleratorType": "v3-32",
}
DISCOVERY = Path(googleapiclient.__file__).parent / "discovery_cache/documents/tpu.v1.json"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        answers = self.server.answers
        if self.path.startswith("/discovery"):
            answer = json.loads(DISCOVERY.read_text()) | {"rootUrl": self.server.url + "/"}
        elif self.path.startswith("/v1/projects/project/locations/zone/nodes/pod?"):
            answer = answers.pop(0) if len(answers) > 1 else answers[0]
            if isinstance(answer, dict):
                endpoints = [{"ipAddress": "127.0.0.1", "port": port} for port in self.server.hosts]
                answer = answer | {"networkEndpoints": endpoints}
        else:
            answer = 404
        status, body = (answer, {"error": {"message": "no"}}) if isinstance(answer, int) else (200, answer)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hosts():
    """Two gRPC servers by port, which stand for the pod's hosts."""
    servers = [grpc.server(ThreadPoolExecutor(1)) for _ in range(2)]
    by_port = {server.add_insecure_port("127.0.0.1:0"): server for server in servers}
    for server in servers:
        server.start()
    yield by_port
    for server in servers:
        server.stop(0).wait()


@pytest.fixture(autouse=True)
def api(monkeypatch, tpu_build, hosts):
    """Gives api.answers (nodes or HTTP statuses) in turn, then repeats the last."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.answers = f"http://127.0.0.1:{server.server_port}", [HEALTHY]
        server.hosts = hosts
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("TPU_API_DISCOVERY_URL", server.url + "/discovery")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(client, "_GCE_METADATA_ENDPOINT", server.url)
        token = AccessTokenCredentials("token", "tests")
        monkeypatch.setattr(GoogleCredentials, "get_application_default", lambda: token)
        monkeypatch.setattr(tpu, "POLL_SECONDS", 0.01)
        monkeypatch.setattr(tpu, "PROBE_SECONDS", 0.5)
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    seen = {}
    monkeypatch.setattr(
        tf.config, "experimental_connect_to_cluster", lambda r: seen.update(hosts=r.cluster_spec().as_dict())
    )
    monkeypatch.setattr(
        tf.tpu.experimental, "initialize_tpu_system", lambda r: seen.update(master=r.master())
    )
    monkeypatch.setattr(tf.distribute, "TPUStrategy", lambda resolver: tf.distribute.get_strategy())
    return seen


def test_a_pod_is_awaited_and_resolved(api, calls, hosts):
    api.answers = [503, *[{"state": "CREATING"}] * 2, *[HEALTHY | {"health": "TIMEOUT"}] * 2, HEALTHY]
    runtime = connect(POD)
    addresses = [f"127.0.0.1:{port}" for port in hosts]
    assert calls == {"hosts": {"worker": addresses}, "master": f"grpc://{addresses[0]}"}
    assert (runtime.name, runtime.device_name, runtime.precision) == ("tpu", "TPU v3", "bfloat16")
    assert (runtime.workers, runtime.memory_bytes) == (1, 16 * 2**30)
    assert runtime.host_device == "/job:worker/replica:0/task:0/device:CPU:0"


def test_one_host_asks_no_api(api, calls, plug_in):
    api.answers = [404]
    plug_in("0x1ae0", "0x005e")
    runtime = connect(Hardware())
    assert calls == {"master": ""}
    assert (runtime.device_name, runtime.host_device) == ("TPU v4", None)


@pytest.mark.parametrize(
    "generation, entry", [("v2/v3", "TPU v2"), ("v5p", "TPU v5p"), ("v99", "TPU v2"), (None, "TPU v2")]
)
def test_a_tpus_memory_is_the_catalogues(generation, entry):
    assert tpu.Tpu(None, generation).memory_bytes == catalogue.DEVICES[entry].memory_gib * 2**30


def fail_to_initialise(monkeypatch, kind):
    def initialise(resolver):
        raise kind(None, None, "No TPU found.\nA long trace")

    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", initialise)


@pytest.mark.parametrize("kind", [tf.errors.UnknownError, tf.errors.NotFoundError, tf.errors.InternalError])
def test_chips_that_do_not_start_get_their_remedies(plug_in, monkeypatch, kind):
    plug_in("0x1ae0", "0x005e")
    fail_to_initialise(monkeypatch, kind)
    monkeypatch.setattr(machine, "libtpu", lambda: Path("libtpu.so"))
    with pytest.raises(UserError, match="No TPU found.\nCheck .* --privileged and --ulimit memlock=-1"):
        connect(Hardware())
    monkeypatch.setattr(machine, "libtpu", lambda: None)
    with pytest.raises(UserError, match="libtpu is not installed"):
        connect(Hardware())


def test_a_pod_with_no_cores_is_refused(monkeypatch):
    fail_to_initialise(monkeypatch, tf.errors.UnknownError)
    with pytest.raises(UserError, match='no TPU cores in "pod"'):
        connect(POD)


def test_float32_on_a_pod_comes_with_a_warning(caplog):
    connect(dataclasses.replace(POD, precision="float32"))
    assert "round the factors" in caplog.text


def test_an_address_in_tpu_name_asks_no_api(api, calls, hosts, monkeypatch):
    api.answers, address = [404], f"127.0.0.1:{min(hosts)}"
    monkeypatch.setenv("TPU_NAME", f"grpc://{address}")
    assert connect(Hardware()).host_device
    assert calls["hosts"] == {"worker": [address]}


@pytest.mark.parametrize(
    "answer, error, message",
    [
        ({"state": "PREEMPTED"}, Interrupted, '"pod" was preempted'),
        ({"state": "STOPPED"}, Interrupted, '"pod" is stopped'),
        ({"state": "REPAIRING"}, Interrupted, "not healthy after .* .state REPAIRING"),
        (503, Interrupted, "no answer from the Cloud TPU API"),
        (404, UserError, 'no TPU named "pod"'),
        (403, UserError, "roles/tpu.viewer"),
    ],
)
def test_each_failure_has_its_own_message(api, answer, error, message):
    api.answers = [answer]
    with pytest.raises(error, match=message):
        connect(dataclasses.replace(POD, tpu_wait_minutes=0.001))


def test_a_host_with_no_server_is_named(hosts):
    hosts[max(hosts)].stop(0).wait()
    with pytest.raises(Interrupted, match=f"no TensorFlow server answers at 127.0.0.1:{max(hosts)}"):
        connect(dataclasses.replace(POD, tpu_wait_minutes=0.001))


def test_an_outage_of_the_api_does_not_stop_a_job(api):
    pod = connect(POD).pod
    api.answers = [503]
    assert pod.check_health() is None


def test_outside_the_cloud_the_zone_is_asked_for():
    with pytest.raises(UserError, match="Hardware.tpu_zone"):
        connect(Hardware(tpu_name="pod"))


def test_a_broken_call_is_explained_by_the_api(api):
    with pytest.raises(Interrupted, match="was preempted"), watching_peers(connect(POD), 60, print):
        api.answers = [{"state": "PREEMPTED"}]
        raise tf.errors.UnavailableError(None, None, "Socket closed")


def test_other_errors_pass_through():
    with pytest.raises(tf.errors.ResourceExhaustedError), watching_peers(connect(POD), 60, print):
        raise tf.errors.ResourceExhaustedError(None, None, "Out of memory")


@pytest.mark.slow
@pytest.mark.parametrize(
    "node, message",
    [({"state": "PREEMPTED"}, "was preempted"), (HEALTHY | {"health": "TIMEOUT"}, "stayed unhealthy")],
)
def test_a_call_that_hangs_on_a_lost_pod_ends_the_process(api, monkeypatch, node, message):
    reports, exited = [], threading.Event()
    monkeypatch.setattr(os, "_exit", lambda code: (reports.append(code), exited.set()))
    with watching_peers(connect(POD), 0.1, reports.append):
        api.answers = [node]
        assert exited.wait(10)
    assert message in reports[0] and reports[1] == 75
