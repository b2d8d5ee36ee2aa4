"""The SavedModel: equal to predict in a process that has no trainer, or not written at all."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.saved_model import module as saved_model

TEXTS = [
    "Où est le café, Straße?",
    "東京は晴れです。",
    "ＦＵＬＬ　ｗｉｄｔｈ１２３",
    "great 👍🏽🎉",
    "",
    "far too long " * 200,
]
TOKENIZERS = {
    "bert": "google/bert_uncased_L-2_H-128_A-2",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "roberta": "FacebookAI/roberta-base",
}
SERVER = """
import json, sys
sys.modules["trainer"] = sys.modules["transformers"] = None
import tensorflow as tf, tensorflow_text
answers = []
for folder, inputs in json.load(sys.stdin):
    loaded = tf.saved_model.load(folder)
    tensors = {name: tf.constant(each) for name, each in inputs.items()}
    outputs = loaded.signatures["serving_default"](**tensors)
    answers.append({name: each.numpy().tolist() for name, each in outputs.items()})
json.dump(answers, sys.stdout, default=bytes.decode)
"""


def with_real_tokenizer(zoo, family, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZERS[family])
    reference.load(zoo.model(family, vocab_size=len(tokenizer)), "classification").save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_a_new_process_serves_what_predict_gives(zoo, tmp_path):
    requests, wanted = [], []
    for family, task, inputs in [
        ("bert", "classification", {"text": TEXTS, "pair": TEXTS[::-1]}),
        ("xlm-roberta", "classification", {"text": TEXTS}),
        ("roberta", "features", {"text": TEXTS}),
    ]:
        rows = [dict(zip(inputs, row, strict=True)) for row in zip(*inputs.values(), strict=True)]
        settings = {
            "Run_task": task,
            "Model_name": with_real_tokenizer(zoo, family, tmp_path / family),
            "Data_predict": tiny.write_jsonl(tmp_path / f"{family}.jsonl", [row | {"id": 1} for row in rows]),
            "Data_pair_column": "pair" if "pair" in inputs else None,
        }
        wanted.append(jobs.run(tmp_path / f"{family}-out", settings, "predict").predictions)
        requests.append(
            [jobs.run(tmp_path / f"{family}-out", settings, "export").path("saved_model/1"), inputs]
        )
    server = subprocess.run(
        [sys.executable, "-c", SERVER],
        input=json.dumps(requests),
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert server.returncode == 0, server.stderr
    for served, predictions in zip(json.loads(server.stdout), wanted, strict=True):
        assert served.keys() == predictions[0].keys() - {"row", "truncated"} and len(predictions) == len(
            TEXTS
        )
        for name, values in served.items():
            column = [line[name] for line in predictions]
            assert values == column if name == "label" else np.allclose(values, column, atol=1e-5)


@pytest.mark.slow
def test_a_tokenizer_that_disagrees_stops_the_export(zoo, tmp_path, monkeypatch):
    real = saved_model.GraphTokenizer
    monkeypatch.setattr(saved_model, "GraphTokenizer", lambda tokenizer, length: real(tokenizer, 5))
    with pytest.raises(trainer.TrainerError, match="token ids differ"):
        jobs.run(tmp_path, zoo.job(), "export")
    assert not list(tmp_path.rglob("*.pb"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tagging", "question_answering", "masked_lm", "causal_lm", "seq2seq"])
def test_other_tasks_are_served_on_token_ids(zoo, tmp_path, task):
    settings = zoo.job(task)
    loaded = tf.saved_model.load(jobs.run(tmp_path, settings, "export").path("saved_model/1"))
    ids = np.array([[0, 9, 12, 30, 2]], np.int32)
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1} | (
        {"token_type_ids": ids % 2} if "question" in task else {}
    )
    served = loaded.signatures["serving_default"](
        **{name: tf.constant(each) for name, each in inputs.items()}
    )
    model, inputs = (
        reference.load(settings["Model_name"], task),
        {name: torch.tensor(each).long() for name, each in inputs.items()},
    )
    if "generated" in served:
        wanted = model.generate(**inputs, max_new_tokens=5)[0, 5 if task == "causal_lm" else 1 :]
        assert served["generated"].numpy()[0, : len(wanted)].tolist() == wanted.tolist()
    else:
        for name, wanted in model(**inputs).items():
            np.testing.assert_allclose(served[name], wanted.detach(), atol=1e-5)
