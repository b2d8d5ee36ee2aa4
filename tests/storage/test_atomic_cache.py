"""A cache entry is whole or absent, and is built once."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer import storage
from trainer.storage import atomic_cache, scratch


def test_a_damaged_record_counts_as_absent(tmp_path):
    path = tmp_path / "record"
    assert atomic_cache.read_record(path) is None
    atomic_cache.write_record(path, {"rows": 12})
    assert atomic_cache.read_record(path) == {"rows": 12}
    path.write_text(path.read_text().replace(": 12", ": 13"))
    assert atomic_cache.read_record(path) is None


def test_an_entry_is_built_once_and_again_after_damage(tmp_path, caplog):
    entry, builds = tmp_path / "entry", []

    def build(folder):
        builds.append(folder)
        (folder / "data").write_text("rows")
        return (1, 2)

    with ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: atomic_cache.get_or_build(entry, build, "damaged"), range(4)))
    assert values == [[1, 2]] * 4 and len(builds) == 1 and not caplog.text
    (entry / "data").unlink()
    atomic_cache.get_or_build(entry, build, "It was damaged")
    assert (entry / "data").read_text() == "rows" and "It was damaged" in caplog.text


def test_a_failed_build_leaves_no_files(tmp_path):
    def build(folder):
        (folder / "data").write_text("half")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        atomic_cache.get_or_build(tmp_path / "entry", build, "damaged")
    assert [path.name for path in tmp_path.iterdir()] == ["entry.lock"]


def test_without_locks_the_first_builder_wins(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "lock", lambda file, wait: False)
    entry = tmp_path / "entry"

    def build(folder):
        (folder / "second").touch()
        atomic_cache.get_or_build(entry, lambda other: (other / "first").touch(), "damaged")

    atomic_cache.get_or_build(entry, build, "damaged")
    assert atomic_cache.read_entry(entry) and "first" in storage.list_names(str(entry))
