"""Every row of a file gets a prediction, blank ones too, and `row` is its place among the data rows."""

import json

import numpy as np
import pytest

from tests.support import jobs
from trainer.jobs.job import inference_job

RECORDS = {
    "classification": {"text": "w1 w2"},
    "tagging": {"tokens": ["w1", "w2"]},
    "question_answering": {"question": "w1 ?", "context": "w2 w3"},
    "masked_lm": {"text": "w1 [MASK]"},
    "causal_lm": {"prompt": "w1 w2"},
    "seq2seq": {"prompt": "w1 w2"},
    "features": {"text": "w1 w2"},
}
FILES = {
    "a.csv": "text\nw1 w2\n\nw3 w4\nw5 w6\n",
    "b.csv": "id,text\n1,w1 w2\n,\n3,w3 w4\n4,w5 w6\n",
    "c.csv": 'id,text\n1,"w1 w2"\n2,""\n3,"w3\n\nw4"\n4,w5 w6\n',
    "a.txt": "w1 w2\n  \nw3 w4\nw5 w6\n",
    "a.json": '[{"text": "w1 w2"}, {"text": null}, {"text": "w3 w4"}, {"text": "w5 w6"}]',
    "a.jsonl": '{"text": "w1 w2"}\n{}\n{"text": "w3 w4"}\n{"text": "w5 w6"}\n',
}


@pytest.mark.slow
@pytest.mark.parametrize("task", RECORDS)
def test_a_blank_row_gets_a_line_in_every_task(zoo, tmp_path, task):
    line = json.dumps(RECORDS[task])
    path = tmp_path / "rows.jsonl"
    path.write_text(f"{line}\n\n{json.dumps(dict.fromkeys(RECORDS[task]))}\n{line}\n")
    settings = zoo.job(task, shallow=True, Data_predict=str(path))
    lines = jobs.run(tmp_path / "run", settings, "predict").predictions
    assert [line["row"] for line in lines] == [1, 2, 3, 4]
    assert len({frozenset(line.keys() - {"truncated"}) for line in lines}) == 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("task", ["classification", "tagging", "seq2seq", "features"])
def test_rows_keep_their_places_in_every_format(zoo, tmp_path, task, name):
    (tmp_path / name).write_text(FILES[name])
    settings = zoo.job(task, shallow=True, Data_predict=str(tmp_path / name))
    job, dataset = inference_job(jobs.config(settings), "predict")
    examples = dataset.examples.take(np.arange(len(dataset.examples))).one_by_one()
    found = [(int(each["examples/record"]), job.task.encoder.decode(each["tokens/ids"])) for each in examples]
    assert found == [(0, "w1 w2"), (1, ""), (2, "w3 w4"), (3, "w5 w6")]
