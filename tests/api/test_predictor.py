"""trainer.load: the lines of predictions.jsonl, from a model that is loaded once."""

import json
import logging
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import peft
import pytest
import transformers

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from tests.support.zoo import write_jsonl
from trainer.hub.weights import StartingWeights

TEXTS = ["w1 w2 [MASK] w3ing", "", "w4 é " * 30, "7"]
TASKS = [
    "tagging",
    "question_answering",
    "masked_lm",
    "causal_lm",
    "seq2seq",
    "embedding",
    "preference",
    "pairs",
]


@pytest.mark.parametrize(
    "task", ["classification", *(pytest.param(task, marks=pytest.mark.slow) for task in TASKS)]
)
def test_every_task_gives_the_lines_of_its_file(zoo, tmp_path, task):
    settings = zoo.job(task, shallow=True, Training_steps=2, QuestionAnswering_max_answer_length=2)
    run = jobs.run(tmp_path / "run", settings)
    takes_strings = task not in ("question_answering", "pairs")
    records = [{"text": text} for text in TEXTS] if takes_strings else zoo.records(task, 5)
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    wanted = jobs.run(
        tmp_path / "out", settings, "predict", Model_name=run.model, Data_predict=file
    ).predictions
    # A generator reads prompts beyond its training length, unless it is given that setting too.
    generates = task in ("causal_lm", "preference", "seq2seq")
    model = trainer.load(tmp_path / "run", ["Data.max_length=32"] * generates)
    for inputs in (records, pd.DataFrame(records), Path(file), *[TEXTS] * takes_strings):
        assert model.predict(inputs) == wanted
    assert model.predict([]) == []
    if task == "question_answering":
        answers = [
            line["answer"]
            for line in model.predict([(each["question"], each["context"]) for each in records])
        ]
        assert answers == [line["answer"] for line in wanted]
    if task == "pairs":
        assert model.predict([(record["sentence1"], record["sentence2"]) for record in records]) == wanted


def test_it_loads_and_traces_once_and_leaves_no_file(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    model = trainer.load(zoo.model("gpt2", "causal_lm", shallow=True), ["Generation.max_new_tokens=3"])
    first = model.predict(["w1 w2"])
    monkeypatch.setattr(StartingWeights, "load", None)
    monkeypatch.setattr("trainer.engine.programs.Program.trace", None)
    assert model.predict(["w1 w2", "w3 " * 20, "w4"] * 20)[:1] == first
    assert model.task == "causal_lm" and not [path for path in tmp_path.rglob("*") if path.is_file()]
    chat = [{"role": role, "content": "w1"} for role in ("user", "assistant", "user")]
    (reply,) = model.predict(chat)
    assert [reply] == model.predict([{"messages": chat}])
    assert [model.predict("w1 w2")] == first


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("llama", "causal_lm"), ("t5", "seq2seq")])
def test_a_calls_generation_settings_need_no_new_trace(zoo, monkeypatch, family, task):
    folder = zoo.model(family, task, shallow=True)
    prompts = ["w1 w2", "w3 w4 w5"]
    model = trainer.load(folder, {"Generation.max_new_tokens": 4, "Data.as_chat": False})
    usual = model.predict(prompts)
    model.predict(prompts, beams=2)  # Beam search has a graph of its own.
    theirs = reference.load(folder, task)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def in_transformers(prompt, beams=1, **settings):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        new = theirs.generate(ids, num_beams=beams, **settings)[0, ids.shape[1] * (task == "causal_lm") :]
        return tokenizer.decode(new, skip_special_tokens=True)

    sampling = {"max_new_tokens": 9, "temperature": 0.8, "top_k": 7, "top_p": 0.9}
    bound = {f"Generation.{name}": value for name, value in sampling.items()}
    samples = trainer.load(folder, bound | {"Run.seed": 2**32 - 1, "Data.as_chat": False}).predict(prompts)
    monkeypatch.setattr("trainer.engine.programs.Program.trace", None)
    for settings in (
        {"max_new_tokens": 19, "min_new_tokens": 19, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 11, "repetition_penalty": 1.7},
        {"max_new_tokens": 6, "beams": 3, "length_penalty": 0.5},
    ):
        texts = [line["text"] for line in model.predict(prompts, **settings)]
        assert texts == [in_transformers(prompt, **settings) for prompt in prompts]
    assert model.predict(prompts, seed=2**32 - 1, **sampling) == samples != model.predict(prompts, **sampling)
    assert model.predict(prompts) == usual
    with pytest.raises(trainer.UserError, match="Did you mean max_new_tokens"):
        model.predict(prompts, max_tokens=3)


def test_one_text_or_pair_gives_one_line_and_logs_nothing(zoo, caplog):
    model = trainer.load(zoo.model(shallow=True))
    theirs = transformers.pipeline("text-classification", zoo.model(shallow=True), top_k=None)
    caplog.set_level(logging.DEBUG, "trainer")
    for ours, asked in (("w1 w2", "w1 w2"), (("w1", "w2 w3"), {"text": "w1", "text_pair": "w2 w3"})):
        found = dict(zip(model.labels, model.predict(ours)["scores"], strict=True))
        assert found == pytest.approx({each["label"]: each["score"] for each in theirs([asked])[0]}, abs=1e-6)
    assert not caplog.records
    with pytest.raises(trainer.UserError, match="generates no text"):
        model.predict("w1", temperature=0)


@pytest.mark.slow
def test_it_remembers_the_column_that_training_was_told_to_use(zoo, tmp_path):
    records = [
        {"text": "w9 w9", "body": each["text"], "label": each["label"]}
        for each in zoo.records("classification")
    ]
    settings = zoo.job(
        shallow=True, Data_train=write_jsonl(tmp_path / "rows.jsonl", records), Data_text_column="body"
    )
    model = trainer.load(jobs.run(tmp_path / "run", settings, Training_steps=1).model)
    assert model.predict(records) == model.predict([record["body"] for record in records])


def test_an_adapter_says_which_task_it_was_trained_for(zoo, tmp_path):
    base = zoo.model(head="features", shallow=True)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    config = peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(tmp_path)
    loaded = trainer.load(base, [f"Model.adapter={str(tmp_path)!r}"])
    lines = loaded.predict(pd.Series(["w1 w2", None], dtype="string"))
    wanted = model(**tiny.tokenizer("bert")(["w1 w2", ""], padding=True, return_tensors="pt")).logits
    np.testing.assert_allclose([line["scores"] for line in lines], wanted.softmax(-1).detach(), atol=1e-5)


def test_a_given_setting_counts_even_if_it_is_the_default(zoo, tmp_path):
    folder = shutil.copytree(zoo.model(shallow=True), tmp_path / "model")
    notes = {"task": "features", "settings": {"Run.seed": 7}}
    config = json.loads((folder / "config.json").read_text()) | {"tf_trainer": notes}
    (folder / "config.json").write_text(json.dumps(config))
    for parameters, wanted in (
        ([], ("features", 7)),
        (["Run.task='classification'", "Run.seed=0"], ("classification", 0)),
    ):
        model = trainer.load(folder, parameters)
        assert (model.task, model._job.config.run.seed) == wanted


def test_a_run_with_no_model_yet_is_named_as_such(tmp_path):
    (tmp_path / "job.json").write_text("{}")
    with pytest.raises(trainer.UserError, match="has not written its model yet"):
        trainer.load(tmp_path)


def test_a_notebook_sees_the_summary_once_for_each_run(zoo, monkeypatch, capsys):
    shell = types.SimpleNamespace(get_ipython=lambda: types.SimpleNamespace(kernel=True))
    config = jobs.config(zoo.job(Hardware_memory_gb=8))
    trainer.run(config, "plan")
    assert not capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "IPython", shell)
    for _ in range(2):
        trainer.run(config, "plan")
        assert capsys.readouterr().out.count("peak, by formula") == 1
    assert not logging.getLogger("trainer").handlers
