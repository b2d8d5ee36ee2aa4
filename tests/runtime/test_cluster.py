import json
import socket

import pytest

from trainer.config import Hardware
from trainer.errors import UserError
from trainer.runtime.cluster import Cluster, find_cluster
from trainer.runtime.devices import connect


def tf_config(jobs, job="worker", index=0):
    return json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})


@pytest.mark.parametrize("job, index, expected", [("chief", 0, 0), ("worker", 1, 2)])
def test_the_chief_comes_first(monkeypatch, job, index, expected):
    monkeypatch.setenv("TF_CONFIG", tf_config({"worker": ["b:1", "c:1"], "chief": ["a:1"]}, job, index))
    assert find_cluster() == Cluster(("a:1", "b:1", "c:1"), expected)


@pytest.mark.parametrize(
    "text, message",
    [
        ("{'cluster': 1}", "double quotes"),
        ("[]", "should look like"),
        (tf_config({"worker": "a:1"}), "list of addresses"),
        (tf_config({"worker": ["a"]}), '"a" is not host:port'),
        (tf_config({"worker": ["a:1", "a:1"]}), "listed twice"),
        (tf_config({"worker": ["a:1"]}, index=1), "not in its cluster"),
        (tf_config({"worker": ["a:1"], "ps": ["b:1"]}), 'the job "ps"'),
    ],
)
def test_a_wrong_tf_config_is_explained(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match=message):
        find_cluster()


def test_slurm_keeps_its_own_order_of_nodes(monkeypatch):
    step = {"STEP_NUM_TASKS": "4", "STEP_NODELIST": "n[9-11]", "STEP_TASKS_PER_NODE": "2,1(x2)"}
    for name, value in (step | {"JOB_ID": "751", "NODEID": "1", "LOCALID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert find_cluster() == Cluster(("n9:20016", "n9:20017", "n10:20016", "n11:20016"), 2)


def test_a_batch_shell_and_an_empty_tf_config_are_no_cluster(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("TF_CONFIG", "{}")
    assert find_cluster() is None


def test_a_slurm_node_whose_name_does_not_resolve_is_refused(monkeypatch):
    def look_up(host, port):
        if host != "n1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(
        "trainer.runtime.host_collectives.join_cluster", lambda *_: pytest.fail("It went on to join.")
    )
    step = {"STEP_NUM_TASKS": "2", "STEP_NODELIST": "n[1-2]", "STEP_TASKS_PER_NODE": "1(x2)"}
    for name, value in (step | {"NODEID": "0", "LOCALID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(UserError, match='"n2" does not resolve.*TF_CONFIG'):
        connect(Hardware())

    # The remedy works: TF_CONFIG wins, and its hosts may come up later.
    monkeypatch.setenv("TF_CONFIG", tf_config({"worker": ["a:1", "b:1"]}))
    find_cluster().check_node_names()
