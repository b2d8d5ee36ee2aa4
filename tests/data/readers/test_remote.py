"""Data on gs://, served by a local emulator."""

import pytest

from tests.support.gcs import emulated_gcs
from tests.support.reading import examples
from trainer import storage
from trainer.data.readers import source_files, split_folder
from trainer.errors import UserError


def test_remote_files_globs_and_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path))
    with emulated_gcs() as gcs:
        for label in ("neg", "pos"):
            storage.write_bytes(f"{gcs.url}/{label}.csv", f"text,label\nsome words,{label}\n".encode())
            storage.write_bytes(f"{gcs.url}/classes/{label}/1.txt", b"some words")
        expected = [("some words", "neg"), ("some words", "pos")]
        assert examples(f"{gcs.url}/neg.csv") == expected[:1]
        assert examples(f"{gcs.url}/*.csv") == examples(f"{gcs.url}/classes") == expected
        for split in ("train", "test"):
            storage.write_bytes(f"{gcs.url}/splits/{split}.csv", f"text,label\nsome words,{split}\n".encode())
        assert examples(split_folder(f"{gcs.url}/splits", "train")) == [("some words", "train")]
        assert not list(tmp_path.rglob("test.csv"))
        storage.write_bytes(f"{gcs.url}/classes/run/status.json", b'{"resumed_from": null}')
        storage.write_bytes(f"{gcs.url}/classes/run/checkpoints/step-1/notes.txt", b"no class")
        assert examples(f"{gcs.url}/classes") == expected
        assert len(source_files(f"{gcs.url}/classes/**/*.txt")) == 2
        with pytest.raises(UserError, match="does not exist"):
            examples(f"{gcs.url}/absent.csv")
