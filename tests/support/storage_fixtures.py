"""Folders on a disk and on an emulated gs://, for the tests of storage and of checkpoints."""

import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest

from tests.support.gcs import emulated_gcs


@pytest.fixture(autouse=True)
def private_folders(tmp_path_factory, monkeypatch):
    temporary = str(tmp_path_factory.mktemp("temporary"))
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TMPDIR", temporary)
    monkeypatch.setattr(tempfile, "tempdir", temporary)


@pytest.fixture(scope="module")
def emulator():
    with emulated_gcs(lease_seconds=0.6) as gcs:
        yield gcs


@pytest.fixture
def gcs(emulator, monkeypatch):
    # The real gap would be most of these tests' time. One test puts it back.
    monkeypatch.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.01)
    for record in (emulator.changes, emulator.downloads, emulator.fault_counts):
        record.clear()
    yield emulator
    emulator.fault_rate, emulator.inject = 0, lambda request: None


@pytest.fixture
def remote(gcs):
    return f"{gcs.url}/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "gcs"])
def folder(request, tmp_path):
    """A folder that does not exist yet, of each kind."""
    return str(tmp_path / "folder") if request.param == "local" else request.getfixturevalue("remote")


@pytest.fixture
def start_python():
    """Starts code in a child process, with `storage` imported. Children are killed with the test."""
    children = []

    def start(code: str) -> subprocess.Popen:
        command = [sys.executable, "-uc", f"import os, sys, time\nfrom trainer import storage\n{code}"]
        root = Path(__file__).parents[2]
        children.append(subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.communicate()


@pytest.fixture
def eventually():
    def wait(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    return wait
