"""What local and gs:// paths have in common."""

from pathlib import Path

import pytest

from trainer import storage
from trainer.errors import UserError


def fill(folder, *names):
    for name in names:
        storage.write_bytes(storage.join(folder, name), name.encode())


@pytest.mark.parametrize("data", [b"", b"a\r\nb\rc\n", bytes(range(256))])
def test_bytes_come_back(folder, data):
    path = storage.join(folder, "deep", "naïve #1 100%.bin")
    storage.write_bytes(path, b"older and longer")
    storage.write_bytes(path, data)
    assert storage.read_bytes(path) == data
    assert storage.checksum(path).size == len(data)
    assert storage.exists(path) and not storage.is_folder(path)
    assert storage.exists(folder) and storage.is_folder(folder + "/")


def test_absent(folder):
    assert not storage.exists(folder) and not storage.is_folder(folder)
    assert storage.list_files(folder) == storage.list_names(folder) == storage.glob(f"{folder}/*") == []
    storage.remove(folder)
    for read in (storage.read_bytes, storage.checksum):
        with pytest.raises(FileNotFoundError):
            read(folder)


def test_listings_span_pages(folder):
    names = sorted([f"{index}.txt" for index in range(7)] + [f"d{index}/x/y" for index in range(7)])
    fill(folder, *names)
    assert storage.list_files(folder) == names
    assert storage.list_names(folder) == [name.split("/")[0] for name in names]


def test_remove_spares_a_longer_name(folder):
    fill(folder, "step-1/a", "step-1/b/c", "step-10/a", "step-1.txt", "file")
    storage.remove(f"{folder}/step-1")
    storage.remove(f"{folder}/file")
    assert storage.list_files(folder) == ["step-1.txt", "step-10/a"]


def test_glob(folder):
    fill(folder, "a.csv", "b.csv", "c.txt", ".hidden.csv", "x/a.csv", "x/y/a.csv", "x/.z/a.csv")
    for pattern, names in {
        "*.csv": ["a.csv", "b.csv"],
        "[ac].???": ["a.csv", "c.txt"],
        "*/a.csv": ["x/a.csv"],
        "**/a.csv": ["a.csv", "x/a.csv", "x/y/a.csv"],
        "x/**": ["x/a.csv", "x/y/a.csv"],
        "a.csv": ["a.csv"],
        "x": [],
    }.items():
        assert storage.glob(f"{folder}/{pattern}") == [f"{folder}/{name}" for name in names], pattern


def test_local_copy(folder):
    storage.write_bytes(f"{folder}/data/train.csv", b"rows")
    copy = storage.local_copy(f"{folder}/data/train.csv")
    assert (copy.name, copy.read_text()) == ("train.csv", "rows")
    assert (storage.local_copy(folder + "/") / "data/train.csv").read_text() == "rows"


def test_publishing_replaces_the_folder(folder):
    fill(folder, "config.json", "stale/shard")
    with storage.publishing(folder, last="config.json") as staged:
        assert not list(staged.iterdir())
        (staged / "config.json").write_text("new")
        (staged / "weights").write_text("new")
    assert storage.list_files(folder) == ["config.json", "weights"]
    assert storage.read_bytes(f"{folder}/config.json") == b"new"


def test_a_failed_publication_changes_nothing(folder):
    fill(folder, "config.json")
    with pytest.raises(ZeroDivisionError), storage.publishing(folder, last="config.json") as staged:
        (staged / "config.json").write_text("new")
        raise ZeroDivisionError
    assert storage.read_bytes(f"{folder}/config.json") == b"config.json"
    assert not staged.exists()


def test_a_killed_publication_is_cleared_and_a_live_one_is_not(tmp_path, start_python):
    fill(str(tmp_path), "model/old")
    child = start_python(
        f"with storage.publishing('{tmp_path}/model') as staged:\n"
        "    (staged / 'half').touch(); print(staged); time.sleep(60)"
    )
    staged = Path(child.stdout.readline().strip())
    fill(str(tmp_path), "other")
    assert staged.exists()
    child.kill()
    child.wait()
    assert storage.list_files(str(tmp_path)) == ["model/old", "other"]
    with storage.publishing(f"{tmp_path}/model"):
        pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model", "other"]


@pytest.mark.parametrize("path", ["s3://bucket/run", "gs:/bucket/run", "gs://", "gs://My Bucket/run"])
def test_a_mistyped_address_is_refused(gcs, path):
    with pytest.raises(UserError, match="gs://bucket/folder"), storage.RunFolder(path):
        pass


def test_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "chosen"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert storage.cache_folder() == tmp_path / "chosen"
    monkeypatch.delenv("TRAINER_CACHE")
    assert storage.cache_folder() == tmp_path / "tf-trainer"


def test_local_use_does_not_import_the_cloud_client(tmp_path, start_python):
    child = start_python(
        f"with storage.RunFolder('{tmp_path}'): storage.write_bytes('{tmp_path}/a', b'')\n"
        "print('google.cloud.storage' in sys.modules, 'tensorflow' in sys.modules)"
    )
    assert child.stdout.read() == "False False\n"


def test_a_damaged_download_is_fetched_again(remote, caplog):
    storage.write_bytes(f"{remote}/train.csv", b"rows")
    storage.local_copy(f"{remote}/train.csv").write_bytes(b"r0ws")
    assert storage.local_copy(f"{remote}/train.csv").read_bytes() == b"rows"
    assert "was damaged" in caplog.text
