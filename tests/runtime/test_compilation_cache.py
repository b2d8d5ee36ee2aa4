import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.support.jobs import ROOT
from trainer.config import Hardware
from trainer.runtime import compilation_cache, machine

PROGRAM = """
import os, sys
from trainer.config import Hardware
from trainer.runtime.environment import prepare
prepare(Hardware(compilation_cache=True))
import tensorflow as tf
for size in (2, 3):
    print(int(tf.function(lambda x: tf.reduce_sum(x @ x), jit_compile=True)(tf.ones([size, size]))))
sys.stdout.flush()
if "kill" in sys.argv:
    os.kill(os.getpid(), 9)
"""
# A key, an HLO module and an executable of 200 bytes, in protobuf's wire format.
ENTRY = b"\x0a\x03key\x12\x03hlo\x1a\xc8\x01" + b"x" * 200
HOUR = 3600


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("exit", 0), ("kill", -signal.SIGKILL)])
def test_a_restart_reuses_sound_entries_and_compiles_damaged_ones_again(tmp_path, ending, code):
    def run():
        environment = os.environ | {"TRAINER_CACHE": str(tmp_path / "a cache")}
        command = [sys.executable, "-c", PROGRAM, ending]
        finished = subprocess.run(command, cwd=ROOT, env=environment, text=True, capture_output=True)
        assert (finished.stdout.split(), finished.returncode) == (["8", "27"], code), finished.stderr

    run()
    sound, damaged = sorted(tmp_path.rglob("*.pb"))
    written, size = sound.stat().st_mtime_ns, damaged.stat().st_size
    damaged.write_bytes(damaged.read_bytes()[: size // 2])
    run()
    assert sound.stat().st_mtime_ns == written
    assert damaged.stat().st_size > size // 2


def write_entry(path, hours_since_use=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(ENTRY)
    os.utime(path, (time.time() - hours_since_use * HOUR, time.time() - 1000 * HOUR))
    return path


def entries_in(folder):
    return sorted(entry.stem for entry in folder.rglob("*.pb"))


def test_an_entry_with_no_checksum_is_kept_only_if_it_is_whole(tmp_path):
    for size in range(len(ENTRY)):
        (tmp_path / f"cut-{size}.pb").write_bytes(ENTRY[:size])
    (tmp_path / "zeros.pb").write_bytes(bytes(len(ENTRY)))
    write_entry(tmp_path / "whole.pb")
    compilation_cache.verify_entries(tmp_path)
    assert entries_in(tmp_path) == ["whole"]


def test_an_entry_may_be_copied_but_not_changed(tmp_path):
    changed, copied = (write_entry(tmp_path / f"{name}.pb") for name in ("changed", "copied"))
    compilation_cache.verify_entries(tmp_path)
    changed.write_bytes(ENTRY.replace(b"xx", b"xy", 1))
    copied.write_bytes(ENTRY)
    compilation_cache.verify_entries(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["copied.pb", "copied.sha256"]


def test_the_least_recently_used_entries_of_all_toolchains_go_first(tmp_path):
    for name, hours in {"a/third": 3, "a/first": 1, "b/second": 2, "b/fourth": 4}.items():
        write_entry(tmp_path / f"{name}.pb", hours)
    of_a_killed_run = write_entry(tmp_path / "a/entry.pb-host-1.tmp")
    compilation_cache.evict(tmp_path, 2 * len(ENTRY))
    assert entries_in(tmp_path) == ["first", "second"] and not of_a_killed_run.exists()


def test_a_running_job_keeps_what_it_may_be_reading_or_writing(tmp_path):
    write_entry(tmp_path / "a/recent.pb", 1)
    write_entry(tmp_path / "a/old.pb", 48)
    being_written = write_entry(tmp_path / "a/entry.pb-host-1.tmp")
    with compilation_cache.mark_in_use(tmp_path / "a"):
        compilation_cache.evict(tmp_path, 0)
        assert entries_in(tmp_path) == ["recent"] and being_written.exists()
    compilation_cache.evict(tmp_path, 0)
    assert entries_in(tmp_path) == []


@pytest.fixture
def gpu_host(monkeypatch, tmp_path):
    """Gives the cache's root, and the calls that are left for the process's exit."""
    at_exit = []
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    monkeypatch.setattr(machine, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(machine, "gpu_models", lambda: {"H100"})
    monkeypatch.setattr(compilation_cache, "LEAST_FREE_BYTES", 0)
    monkeypatch.setattr(compilation_cache.atexit, "register", lambda *call: at_exit.append(call))
    return tmp_path / "xla", at_exit


def test_the_default_is_a_private_bounded_cache_of_gpu_programs(gpu_host):
    root, at_exit = gpu_host
    root.mkdir(mode=0o755)
    compilation_cache.set_flags(Hardware(compilation_cache_gb=1.5 * len(ENTRY) / 2**30))
    (folder,) = root.iterdir()
    assert os.environ["TF_XLA_FLAGS"] == (
        f'--tf_xla_persistent_cache_directory="{folder}" --tf_xla_persistent_cache_device_types=GPU'
    )
    assert compilation_cache.cache_is_on() and root.stat().st_mode & 0o777 == 0o700
    write_entry(folder / "first.pb")
    write_entry(folder / "second.pb")
    ((function, *arguments),) = at_exit
    function(*arguments)
    assert len(entries_in(root)) == 1


@pytest.mark.parametrize(
    ("hardware", "has_driver"),
    [(Hardware(compilation_cache=False), True), (Hardware(cpu_replicas=2), True), (Hardware(), False)],
)
def test_it_is_off_when_asked_and_without_gpus(gpu_host, monkeypatch, hardware, has_driver):
    monkeypatch.setattr(machine, "has_cuda_driver", lambda: has_driver)
    compilation_cache.set_flags(hardware)
    assert not compilation_cache.cache_is_on() and not gpu_host[0].exists()


def test_a_full_disk_is_only_read(gpu_host, monkeypatch, caplog):
    monkeypatch.setattr(
        compilation_cache, "LEAST_FREE_BYTES", 2 * shutil.disk_usage(gpu_host[0].parent).total
    )
    compilation_cache.set_flags(Hardware())
    assert "--tf_xla_persistent_cache_read_only=true" in os.environ["TF_XLA_FLAGS"]
    assert not compilation_cache.cache_is_on() and "nearly full" in caplog.text


def test_a_spent_quota_counts_as_a_full_disk(gpu_host, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    compilation_cache.set_flags(Hardware())
    assert "--tf_xla_persistent_cache_read_only=true" in os.environ["TF_XLA_FLAGS"]


def test_a_folder_that_cannot_be_made_leaves_it_off(gpu_host, monkeypatch, caplog):
    root, _ = gpu_host
    root.touch()
    compilation_cache.set_flags(Hardware())
    monkeypatch.setenv("TRAINER_CACHE", str(root / "below a file"))
    compilation_cache.set_flags(Hardware())
    assert not compilation_cache.cache_is_on() and caplog.text.count("cache is off") == 2


def test_only_cards_of_one_model_share_entries(gpu_host, monkeypatch):
    def toolchain_of(card):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", card)
        return compilation_cache.toolchain()

    assert toolchain_of("0") == toolchain_of("1")
    monkeypatch.setattr(machine, "gpu_models", lambda: {"H100", "T4"})
    assert toolchain_of("0") != toolchain_of("1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    compilation_cache.set_flags(Hardware())
    assert not compilation_cache.cache_is_on()


@pytest.mark.parametrize(
    ("more", "is_on"),
    [
        ("", True),
        ("--tf_xla_persistent_cache_device_types=CPU,GPU", True),
        ("--tf_xla_persistent_cache_device_types=CPU", False),
        ("--tf_xla_persistent_cache_read_only", False),
        ("--tf_xla_persistent_cache_read_only=false", True),
        ("--tf_xla_persistent_cache_directory=", False),
    ],
)
def test_the_users_flags_stand(gpu_host, monkeypatch, more, is_on):
    own = f"--tf_xla_persistent_cache_directory='my cache' {more}"
    monkeypatch.setenv("TF_XLA_FLAGS", own)
    compilation_cache.set_flags(Hardware(compilation_cache=True))
    assert os.environ["TF_XLA_FLAGS"] == own and compilation_cache.cache_is_on() == is_on
