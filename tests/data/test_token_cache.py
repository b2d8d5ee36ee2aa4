"""The token cache holds just what a task gave it, and only its user can read it."""

import errno
import os

import numpy as np
import pytest

from tests.support import jobs
from trainer import storage
from trainer.data import cache
from trainer.data.examples import Examples
from trainer.errors import UserError
from trainer.jobs.job import training_job
from trainer.storage.scratch import scratch_folder

IDS = {"tokens/ids": [[1, 2], [3]]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens/marks": [[1], [0, 0]]}, "tokens/ids and tokens/marks differ in length"),
        ({"examples/stars": [5]}, "one item for each example"),
        ({"examples/id": [1, 2**31]}, "examples/id holds 2147483648"),
        ({"tokens/hashes": [[0, -(2**40)], [0]]}, "32 bits"),
        ({"examples/id": [1, 2**70]}, "32 bits"),
    ],
)
def test_fields_that_would_be_garbled_are_refused(fields, message):
    with pytest.raises(UserError, match=message):
        Examples.of(IDS | fields)


def test_later_changes_are_held_to_the_same_rules(tmp_path):
    examples = Examples.of(IDS | {"examples/id": [-(2**31), 2**31 - 1]})
    with pytest.raises(UserError, match="tokens/marks has 2 entries, but its stream has 3"):
        examples.updated({"tokens/marks": np.ones(2)})
    with pytest.raises(UserError, match="32 bits"):
        examples.updated({"examples/id": np.array([1, 2**32 - 1], np.uint32)})
    with pytest.raises(UserError, match="tokens/ids has 2 entries"):
        cache.write_examples(tmp_path, [Examples({"tokens/ids": np.ones(2)}, examples.lengths)])
    with pytest.raises(UserError, match="examples/id is missing"):
        cache.write_examples(tmp_path, [examples, Examples.of(IDS)])


def test_a_field_may_have_whole_numbers_first_and_fractions_later(tmp_path):
    chunks = [Examples.of(IDS | {"examples/stars": stars}) for stars in ([4, 5], [3.5, 1], [2, 2])]
    stored = cache.TokenCache(
        *cache.cached(tmp_path, "key", lambda folder: cache.write_examples(folder, chunks))
    )
    assert stored.column("examples/stars").tolist() == [4, 5, 3.5, 1, 2, 2]


def test_only_the_caches_own_errors_are_blamed_on_it(tmp_path):
    def read():
        yield Examples.of(IDS)
        raise FileNotFoundError(errno.ENOENT, "No such file", "lexicon.txt")

    with pytest.raises(FileNotFoundError, match="lexicon.txt"):
        cache.cached(tmp_path, "key", lambda folder: cache.write_examples(folder, read()))
    with pytest.raises(UserError, match="Cannot write the token cache"):
        cache.write_examples(tmp_path / "absent", read())


def mode_of(path):
    return path.stat().st_mode & 0o777


@pytest.mark.parametrize("exists", [False, True])
def test_other_users_cannot_enter_the_cache(zoo, tmp_path, monkeypatch, exists):
    root = tmp_path / "cache"
    monkeypatch.setenv("TRAINER_CACHE", str(root))
    if exists:
        for folder in (root, root / "tokens", root / "downloads"):
            folder.mkdir()
            folder.chmod(0o777)
    training_job(jobs.config(zoo.job(shallow=True)))
    assert list(root.glob("tokens/*/tokens.ids"))
    assert mode_of(root / "tokens") == mode_of(storage.cache_folder("downloads")) == 0o700
    assert mode_of(root) == (0o777 if exists else 0o700)
    with scratch_folder(root) as scratch:
        assert mode_of(scratch.parent) == 0o700


def test_a_part_of_the_cache_that_is_another_users_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    (tmp_path / "tokens").mkdir()
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    assert storage.cache_folder("tokens") == tmp_path / f"tokens-{other}"
