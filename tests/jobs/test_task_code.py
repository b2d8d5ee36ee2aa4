"""A token cache is reused only where the task's code is known to be the same."""

import dataclasses
import gc

import pytest

from tests.support import jobs
from trainer.jobs.job import Job

SOURCE = """
from trainer.tasks.classification.task import Classification

class Own(Classification):
    def encode(self, records, split):
        examples = super().encode(records, split)
        return examples.updated({{"examples/mark": examples["examples/labels"] * 0 + {mark}}})
"""


def job_with(task, zoo):
    config = jobs.config(zoo.job())
    return Job(dataclasses.replace(config, run=dataclasses.replace(config.run, task=task)), "train")


@pytest.mark.parametrize("module", ["a_notebook", __name__])
def test_a_task_in_no_file_never_meets_an_earlier_cache_and_leaves_none(zoo, module):
    for mark in (1, 2):
        cell = {"__name__": module}
        exec(SOURCE.format(mark=mark), cell)
        job = job_with(cell["Own"], zoo)
        examples = job.datasets.dataset("train").examples
        assert set(examples.column("examples/mark")) == {mark}
    assert examples.folder.exists()
    del job
    gc.collect()
    assert not examples.folder.exists()


def test_a_task_in_a_file_has_its_cache_reused_until_the_file_changes(zoo, tmp_path):
    folders = []
    for mark in (1, 1, 2):
        file = tmp_path / "own.py"
        file.write_text(SOURCE.format(mark=mark))
        module = {"__name__": __name__}
        exec(compile(file.read_text(), file, "exec"), module)
        folders.append(job_with(module["Own"], zoo).datasets.dataset("train").examples.folder)
    assert folders[0] == folders[1] != folders[2]
