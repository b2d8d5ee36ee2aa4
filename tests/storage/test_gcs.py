"""What only gs:// has: a network that fails, generations, accounts and limits."""

import gzip
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gcs import FAULTS
from trainer import storage
from trainer.errors import Interrupted, UserError
from trainer.storage.gcs import client, objects, transfer


def once_each(fault, where=lambda request: True):
    """Fails the first try of each distinct request."""
    seen = set()

    def inject(request):
        key = (
            request.method,
            request.path,
            request.name,
            *map(request.headers.get, ("range", "content-range")),
        )
        if where(request) and key not in seen:
            seen.add(key)
            return fault
        return None

    return inject


@pytest.mark.parametrize("fault", FAULTS)
def test_every_request_is_retried(gcs, remote, fault):
    gcs.inject = once_each(fault)
    storage.write_bytes(f"{remote}/a", b"content")
    assert storage.read_bytes(f"{remote}/a") == b"content"
    assert storage.list_files(remote) == ["a"]
    storage.remove(remote)
    assert not storage.exists(remote)
    assert gcs.faults >= 5


@pytest.mark.parametrize("fault", [503, "cut_reply", "garble"])
def test_a_large_file_moves_in_chunks(gcs, remote, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4 << 20)
    data = random.Random(0).randbytes(9 << 20)
    (tmp_path / "large").write_bytes(data)
    gcs.inject = once_each(fault, lambda request: request.method == "PUT" or "range" in request.headers)
    objects.upload(tmp_path / "large", f"{remote}/large")
    assert storage.local_copy(f"{remote}/large").read_bytes() == data
    assert gcs.faults == 6
    assert len(gcs.changes) == 1


def fail_a_session(gcs, fault, chunk):
    """From its given chunk on, the first upload session answers nothing but the fault."""
    sessions, chunks = [], []

    def inject(request):
        (sessions if request.method == "POST" else chunks).append(request)
        return fault if request.method == "PUT" and len(sessions) == 1 and len(chunks) > chunk else None

    gcs.inject = inject


@pytest.mark.parametrize(
    "fault, chunk",
    [(404, 0), (410, 1), ("store_nothing", 0), ("store_nothing", 1), ("store_part", 0), ("store_part", 2)],
)
def test_an_upload_that_cannot_go_on_starts_again(gcs, remote, monkeypatch, fault, chunk):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4 << 20)
    monkeypatch.setenv("TRAINER_RETRY_SECONDS", "2")
    data = random.Random(0).randbytes(9 << 20)
    fail_a_session(gcs, fault, chunk)
    storage.write_bytes(remote, data)
    assert storage.read_bytes(remote) == data
    assert (gcs.faults, len(gcs.changes)) == (1, 1)


def test_sessions_that_keep_dying_are_an_interruption(gcs, remote):
    gcs.inject = lambda request: 410 if request.method == "PUT" else None
    with pytest.raises(Interrupted, match="lost the upload"):
        storage.write_bytes(remote, bytes(9 << 20))
    assert gcs.faults == transfer.MAX_SESSIONS


def test_a_session_that_cannot_open_means_a_missing_bucket(gcs, remote):
    gcs.inject = lambda request: 404
    with pytest.raises(UserError, match="does not exist"):
        storage.write_bytes(remote, bytes(9 << 20))


def test_a_small_garbled_transfer_is_repeated(gcs, remote):
    gcs.inject = once_each("garble", lambda request: request.method == "POST" or "alt" in request.query)
    storage.write_bytes(f"{remote}/a", b"x" * 5000)
    assert storage.read_bytes(f"{remote}/a") == b"x" * 5000
    assert (gcs.faults, len(gcs.changes)) == (2, 1)


def test_an_outage_is_an_interruption(gcs, remote, monkeypatch):
    monkeypatch.setenv("TRAINER_RETRY_SECONDS", "0.2")
    gcs.fault_rate = 1
    for operation in (storage.exists, storage.read_bytes, storage.list_files, storage.remove):
        with pytest.raises(Interrupted, match=remote):
            operation(remote)


@pytest.mark.parametrize(("status", "words"), [(401, "credentials"), (403, "roles/storage.objectUser")])
def test_a_refusal_is_explained_and_not_retried(gcs, remote, status, words):
    gcs.inject = lambda request: status
    with pytest.raises(UserError, match=words):
        storage.write_bytes(remote, b"")
    assert gcs.faults == 1


def test_a_missing_bucket_is_not_a_missing_file(gcs):
    for operation in (storage.exists, storage.read_bytes, lambda path: storage.write_bytes(path, b"")):
        with pytest.raises(UserError, match="bucket elsewhere"):
            operation("gs://elsewhere/file")


def test_missing_credentials(gcs, remote, tmp_path, monkeypatch):
    # A named key file ends the search for credentials, so nothing else is asked.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.environment["STORAGE_EMULATOR_HOST"])
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(UserError, match="gcloud auth"):
        storage.exists(remote)


def test_writes_to_an_object_are_a_second_apart(gcs, remote, monkeypatch):
    monkeypatch.undo()
    for name in "aba":
        storage.write_bytes(f"{remote}/{name}", b"")
    assert gcs.changes[2][2] - gcs.changes[0][2] >= 1


def test_a_copy_is_downloaded_once_a_generation(gcs, remote):
    storage.write_bytes(f"{remote}/a", b"one")
    with ThreadPoolExecutor(4) as pool:
        (first,) = set(pool.map(storage.local_copy, [remote] * 4))
    assert len(gcs.downloads) == 1
    storage.write_bytes(f"{remote}/a", b"two")
    assert (storage.local_copy(remote) / "a").read_bytes() == b"two"
    assert (first / "a").read_bytes() == b"one"
    with pytest.raises(FileNotFoundError):
        storage.local_copy(f"{remote}/b")


def test_a_file_replaced_during_a_read_is_read_again(gcs, remote):
    storage.write_bytes(remote, b"old")

    def replace(request):
        if "alt" in request.query and len(gcs.changes) == 1:
            storage.write_bytes(remote, b"newer")

    gcs.inject = replace
    assert storage.local_copy(remote).read_bytes() == b"newer"


def test_a_file_stored_compressed_is_unpacked(remote):
    def upload(bucket, name):
        blob = bucket.blob(name)
        blob.content_encoding = "gzip"
        blob.upload_from_string(gzip.compress(b"text,label"))

    client.call(remote, upload)
    assert storage.read_bytes(remote) == b"text,label"


def test_a_conditional_write_needs_the_current_generation(remote):
    first = transfer.send(io.BytesIO(b"a"), remote, if_generation=0)
    transfer.send(io.BytesIO(b"b"), remote, if_generation=first)
    for stale in (0, first):
        with pytest.raises(client.Changed):
            transfer.send(io.BytesIO(b"c"), remote, if_generation=stale)


def test_the_last_file_is_absent_while_the_others_change(gcs, remote):
    for name in ("config.json", "stale"):
        storage.write_bytes(f"{remote}/{name}", b"old")
    gcs.changes.clear()
    with storage.publishing(remote, last="config.json") as staged:
        for name in ("a", "config.json", "z"):
            (staged / name).write_text("new")
    assert [f"{method} {name.split('/')[1]}" for method, name, _ in gcs.changes] == [
        "DELETE config.json",
        "DELETE stale",
        "UPLOAD a",
        "UPLOAD z",
        "UPLOAD config.json",
    ]


def test_offloaded_files_leave_the_disk_and_replace_nothing_until_all_are_there(gcs, remote):
    def contents():
        return {name: storage.read_bytes(f"{remote}/{name}") for name in storage.list_files(remote)}

    def publish(fails):
        with storage.publishing(f"{remote}/model", last="config.json") as staged:
            for name in ("a", "b", "config.json"):
                assert storage.list_files(str(staged)) == []
                (staged / name).write_text(name)
                written[name] = storage.file_checksum(staged / name)
                if name != "config.json":
                    storage.offload(staged, name, f"{remote}/model")
            assert storage.staged_checksums(staged, f"{remote}/model") == written
            assert contents().items() >= old.items()
            if fails:
                raise UserError("It overflows.")

    written = {}
    old = {"model/a": b"old", "model/config.json": b"old", "model/stale": b"old"}
    for name, data in old.items():
        storage.write_bytes(f"{remote}/{name}", data)
    with pytest.raises(UserError, match="overflows"):
        publish(fails=True)
    assert contents() == old
    storage.write_bytes(f"{remote}/.trainer-partial-model/c", b"left by a killed job")
    gcs.inject = once_each("cut_reply", lambda request: "rewriteTo" in request.path)
    publish(fails=False)
    assert contents() == {f"model/{name}": name.encode() for name in written}
    assert gcs.faults == 2
