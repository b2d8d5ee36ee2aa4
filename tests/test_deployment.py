"""The files under docker/, checked without a container engine or a cluster."""

import json
import os
import re
import signal
import subprocess
import sysconfig
import time
import tomllib
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trainer.errors import Interrupted, UserError
from trainer.runtime.cluster import find_cluster

ROOT = Path(__file__).parents[1]
DOCKER = ROOT / "docker"
SERVICE, JOB = yaml.safe_load_all((DOCKER / "kubernetes-job.yaml").read_text())


@pytest.mark.parametrize("name", ["Dockerfile.gpu", "Dockerfile.tpu"])
def test_dockerfile(name):
    hadolint = Path(sysconfig.get_path("scripts"), "hadolint")
    result = subprocess.run([hadolint, DOCKER / name], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    last = dict(re.findall(r"^([A-Z]+) (.*)", (DOCKER / name).read_text(), re.MULTILINE))
    assert last["FROM"] == "${BASE_IMAGE}"
    assert int(last["USER"]) > 0  # Kubernetes checks runAsNonRoot only against a number.
    assert json.loads(last["ENTRYPOINT"])[-3:] == ["python", "-m", "trainer"]


@pytest.mark.parametrize("shell, name", [("sh", "setup-tpu.sh"), ("bash", "slurm.sbatch")])
def test_shell_syntax(shell, name):
    subprocess.run([shell, "-n", DOCKER / name], check=True)


def test_tpu_pins_satisfy_the_package():
    lines = (DOCKER / "requirements-tpu.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    assert "tensorflow" not in pins
    pins["tensorflow"] = pins["tensorflow-tpu"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


@pytest.mark.parametrize("resource", [SERVICE, JOB], ids=["service", "job"])
def test_kubernetes_schema(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_job_restarts_when_interrupted_and_stops_on_a_user_error():
    rules = JOB["spec"]["podFailurePolicy"]["rules"]
    actions = {
        code: rule["action"] for rule in rules for code in rule.get("onExitCodes", {}).get("values", [])
    }
    assert actions == {Interrupted.exit_code: "Ignore", UserError.exit_code: "FailJob"}
    assert JOB["spec"]["template"]["spec"]["restartPolicy"] == "Never"


def test_the_jobs_pods_find_each_other(monkeypatch):
    spec, pod, service = JOB["spec"], JOB["spec"]["template"], SERVICE["metadata"]["name"]
    assert pod["spec"]["subdomain"] == service and SERVICE["spec"]["selector"] == pod["metadata"]["labels"]
    assert spec["parallelism"] == spec["completions"]
    variables = {variable["name"]: variable.get("value") for variable in pod["spec"]["containers"][0]["env"]}
    monkeypatch.setenv("TF_CONFIG", variables["TF_CONFIG"].replace("$(WORKER_INDEX)", "1"))
    cluster = find_cluster()
    names = [f"{JOB['metadata']['name']}-{index}.{service}:2222" for index in range(spec["completions"])]
    assert (list(cluster.addresses), cluster.index) == (names, 1)


@pytest.fixture
def sbatch(tmp_path):
    """Runs the batch script with stand-ins for Slurm's commands and for the trainer."""

    def start(trainer, **variables):
        programs = {
            # Two tasks, of which the highest exit code counts.
            "srun": 'shift 2; RANK=0 "$@" & echo $! > task; RANK=1 "$@"; second=$?\n'
            "wait $!; exit $(($? > second ? $? : second))",
            "scontrol": 'echo "$@" > requeued',
            "python": trainer,
        }
        for name, text in programs.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
            (tmp_path / name).chmod(0o755)
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "python", "SLURM_JOB_ID": "7"}
        command = ["bash", DOCKER / "slurm.sbatch", '--gin_param=Data.train="a b.csv"']
        return subprocess.Popen(command, cwd=tmp_path, env=variables)

    return start


@pytest.mark.parametrize(
    "codes, restarts, expected, requeued",
    [
        ("0 0", 0, 0, False),
        ("75 75", 0, 75, True),
        ("137 75", 0, 137, True),
        ("75 75", 20, 75, False),
        ("2 75", 0, 2, False),
        ("75 1", 0, 1, False),
    ],
)
def test_slurm_requeues_only_what_can_resume(sbatch, tmp_path, codes, restarts, expected, requeued):
    job = sbatch(
        f'echo "$3" > argument; codes=({codes}); exit ${{codes[RANK]}}', SLURM_RESTART_COUNT=str(restarts)
    )
    assert job.wait(10) == expected
    assert (tmp_path / "requeued").exists() == requeued
    assert (tmp_path / "argument").read_text() == '--gin_param=Data.train="a b.csv"\n'


def test_slurm_lets_a_signalled_trainer_save(sbatch, tmp_path):
    job = sbatch(
        "((RANK)) && exit 0; trap 'sleep 0.2; touch saved; exit 75' TERM; sleep 0.1; touch ready\n"
        "for _ in {1..200}; do sleep 0.05; done"
    )
    while not (tmp_path / "ready").exists():
        assert job.poll() is None
        time.sleep(0.02)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)
    assert job.wait(10) == 75
    assert (tmp_path / "saved").exists()
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
