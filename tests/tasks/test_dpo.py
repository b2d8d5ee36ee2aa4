"""DPO against TRL, the forms of its data, and its reference."""

import json
import math
import shutil

import datasets
import numpy as np
import pytest
import safetensors.numpy
import transformers
import trl

from tests.support import jobs, reference
from tests.support.zoo import write_jsonl
from trainer.errors import UserError
from trainer.jobs import frozen_scores
from trainer.jobs.job import Job


def said(role, content):
    return {"role": role, "content": content}


def as_chat(record):
    replies = {side: [said("assistant", record[side].strip())] for side in ("chosen", "rejected")}
    return {"prompt": [said("user", record["prompt"])]} | replies


@pytest.mark.parametrize(
    ("family", "form"), [("gpt2", dict), pytest.param("llama", as_chat, marks=pytest.mark.slow)]
)
def test_three_steps_equal_trls(zoo, tmp_path, family, form):
    records = [form(record) for record in zoo.records("preference")]
    file = write_jsonl(tmp_path / "pairs.jsonl", records)
    settings = zoo.job("preference", family, Data_train=file, **reference.THREE_STEPS)
    ours = jobs.run(tmp_path / "run", settings)
    start = settings["Model_name"]
    model = reference.load(start, "causal_lm")
    options = trl.DPOConfig(
        tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False
    )
    theirs = trl.DPOTrainer(
        model,
        reference.load(start, "causal_lm"),
        options,
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(start),
    )

    def loss_of(places):
        return theirs.compute_loss(
            model.train(), theirs.data_collator([theirs.train_dataset[i] for i in places])
        )

    reference.assert_same_training(ours, model, reference.three_steps(model, loss_of, len(records)))
    assert ours.losses[0] == pytest.approx(math.log(2), abs=1e-6)
    logged = theirs._metrics["train"]
    np.testing.assert_allclose(ours.column("reward_margin"), logged["rewards/margins"], atol=2e-5)
    np.testing.assert_allclose(
        ours.column("reward_accuracy")[1:], logged["rewards/accuracies"][1:], atol=1e-6
    )


@pytest.mark.slow
def test_the_reference_is_scored_once_and_an_export_remembers_it(zoo, tmp_path, monkeypatch):
    settings = zoo.job("preference", shallow=True, Data_eval=zoo.data("preference"), Model_lora_rank=2)
    trained = jobs.run(tmp_path / "run", settings, Training_steps=9, Optimizer_learning_rate=1e-2)
    scores = trained.json("eval.json")
    assert scores["reward_accuracy"] > 0.7 and scores["reward_margin"] > 0 and scores["loss"] < math.log(2)

    with monkeypatch.context() as patch:
        patch.setattr(frozen_scores, "_score", None)
        assert jobs.session(settings).model.teacher is None
    settings |= {"Model_name": trained.model, "Data_predict": zoo.data("preference", 3)}
    assert jobs.run(tmp_path / "again", settings, "eval").json("eval.json") == pytest.approx(scores, abs=1e-5)
    answers = jobs.run(tmp_path / "again", settings, "predict").predictions
    assert answers == jobs.run(tmp_path / "plain", settings, "predict", Run_task="causal_lm").predictions


@pytest.mark.slow
def test_a_reference_that_has_changed_since_training_is_refused(zoo, tmp_path):
    settings = zoo.job("preference", shallow=True, Training_steps=1)
    start = shutil.copytree(settings["Model_name"], tmp_path / "start")
    trained = jobs.run(tmp_path / "run", settings, Model_name=str(start))
    settings |= {"Model_name": trained.model, "Data_eval": settings["Data_train"]}
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"activation_function": "relu"}))
    with pytest.raises(UserError, match="has another config than when this model was trained"):
        jobs.run(tmp_path / "run", settings, "eval")
    weights = safetensors.numpy.load_file(start / "model.safetensors")
    doubled = {name: 2 * weight for name, weight in weights.items()}
    safetensors.numpy.save_file(doubled, start / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="has other weights than when this model was trained"):
        jobs.run(tmp_path / "run", settings, "eval")


def first_pair(zoo, tmp_path, records, **settings):
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    job = Job(jobs.config(zoo.job("preference", Data_train=file, **settings)), "train")
    dataset = job.datasets.dataset("train")
    (example,) = dataset.examples.take(np.arange(1)).one_by_one()
    return job.task.describe_example(example), dataset.describe()


ASKED = [said("user", "w1"), said("assistant", "w2"), said("user", "w3")]
WHOLE = {"chosen": [*ASKED, said("assistant", "w4")], "rejected": [*ASKED, said("assistant", "w5 w6")]}
SHARE_GPT = [
    {"from": who, "value": turn["content"]}
    for who, turn in zip(("human", "gpt", "human"), ASKED, strict=True)
]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": "w4", "rejected": "w5 w6"},
        {"prompt": ASKED, "chosen": WHOLE["chosen"][-1:], "rejected": WHOLE["rejected"][-1:]},
        {"prompt": ASKED} | WHOLE,
        WHOLE,
        {"prompt": "w3", "prompt_id": "a1", "messages": WHOLE["chosen"], "score_chosen": 9} | WHOLE,
        {
            "conversations": SHARE_GPT,
            "chosen": {"from": "gpt", "value": "w4"},
            "rejected": {"from": "gpt", "value": "w5 w6"},
        },
    ],
)
def test_every_form_of_a_chat_gives_the_same_pair(zoo, tmp_path, record):
    prompt = "user w1 [SEP] assistant w2 [SEP] user w3 [SEP] assistant"
    shown, _ = first_pair(zoo, tmp_path, [record])
    assert shown == f"chosen: {prompt}⟦ w4 [SEP]⟧\nrejected: {prompt}⟦ w5 w6 [SEP]⟧"


@pytest.mark.parametrize(
    ("record", "settings", "prompt"),
    [
        ({"prompt": "w1 w2", "chosen": " w4", "rejected": " w5 w6"}, {}, "w1 w2"),
        ({"chosen": "w1 w2 w4", "rejected": "w1 w2 w5 w6"}, {}, "w1 w2"),
        ({"ask": "w1 w2", "chosen": " w4", "rejected": " w5 w6"}, {"Data_text_column": "ask"}, "w1 w2"),
        (
            {"question": "w1", "chosen": "w4", "rejected": "w5 w6"},
            {"Data_as_chat": True},
            "user w1 [SEP] assistant",
        ),
    ],
)
def test_the_forms_of_plain_text(zoo, tmp_path, record, settings, prompt):
    shown, summary = first_pair(zoo, tmp_path, [record], **settings)
    assert shown == f"chosen: {prompt}⟦ w4 [SEP]⟧\nrejected: {prompt}⟦ w5 w6 [SEP]⟧"
    assert 'chosen: "chosen"; rejected: "rejected"' in summary and "not used" not in summary


SYSTEM = said("system", "w7")  # The tokenizer lacks the word "system".
YES, NO = said("assistant", "w4"), said("assistant", "w5 w6")
LONG = "w1 w2 w3 w7 w8 w9"


@pytest.mark.parametrize(
    ("prompt", "repeated", "wanted"),
    [
        ([SYSTEM, ASKED[0]], ASKED[:1], "[UNK] w7 [SEP] user w1"),
        (ASKED[:1], [SYSTEM, ASKED[0]], "[UNK] w7 [SEP] user w1"),
        ([SYSTEM], ASKED[:1], "[UNK] w7 [SEP] user w1"),
        (ASKED, ASKED[2:], "user w1 [SEP] assistant w2 [SEP] user w3"),
        (ASKED[2:], ASKED, "user w1 [SEP] assistant w2 [SEP] user w3"),
        (ASKED[:1], ASKED[1:], "user w1 [SEP] assistant w2 [SEP] user w3"),
        ("w1", ASKED[1:], "user w1 [SEP] assistant w2 [SEP] user w3"),
        (ASKED[:2], [], "user w1 [SEP] assistant w2"),
        ("w1", [], "user w1"),
    ],
)
def test_each_turn_of_a_prompt_appears_once(zoo, tmp_path, prompt, repeated, wanted):
    record = {"prompt": prompt, "chosen": [*repeated, YES], "rejected": [*repeated, NO]}
    shown, _ = first_pair(zoo, tmp_path, [record])
    wanted += " [SEP] assistant"
    assert shown == f"chosen: {wanted}⟦ w4 [SEP]⟧\nrejected: {wanted}⟦ w5 w6 [SEP]⟧"


@pytest.mark.parametrize(
    ("prompt", "start", "others", "settings", "wanted"),
    [
        ("w1", "w1", [], {}, "w1"),
        ("w1\n", " w1", [], {}, "w1"),
        ("w1", "w7 w1 w8", [], {}, "w7 w1 w8"),
        ("w1", "w1", [], {"Data_as_chat": True}, "user w1 [SEP] assistant"),
        (LONG, LONG, [{"prompt": "w1", "chosen": " w2", "rejected": " w3"}], {}, LONG),
        # In a file whose replies lack their prompts, a short one is repeated by chance.
        ("w1 ", "w1", [{"prompt": "w1", "chosen": " w2", "rejected": " w3"}], {}, "w1 w1"),
    ],
)
def test_a_text_that_both_replies_repeat_appears_once(zoo, tmp_path, prompt, start, others, settings, wanted):
    record = {"prompt": prompt, "chosen": f"{start} w4", "rejected": f"{start} w5 w6"}
    shown, _ = first_pair(zoo, tmp_path, [record, *others], **settings)
    assert shown == f"chosen: {wanted}⟦ w4 [SEP]⟧\nrejected: {wanted}⟦ w5 w6 [SEP]⟧"


@pytest.mark.parametrize("empty", ["", [], [said("assistant", "")]])
def test_an_empty_reply_is_its_end_token(zoo, tmp_path, empty):
    shown, _ = first_pair(zoo, tmp_path, [{"prompt": ASKED, "chosen": [YES], "rejected": empty}])
    assert shown.endswith("rejected: user w1 [SEP] assistant w2 [SEP] user w3 [SEP] assistant⟦ [SEP]⟧")


@pytest.mark.parametrize("form", [dict, as_chat])
def test_pairs_with_one_prompt_are_the_same_input(zoo, tmp_path, form):
    texts = [("w1", " w2", " w3"), ("w1", " w4", " w5"), ("w6", " w2", " w3")]
    records = [form(dict(zip(("prompt", "chosen", "rejected"), each, strict=True))) for each in texts]
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    job = Job(jobs.config(zoo.job("preference", Data_train=file)), "train")
    first, second, third = map(job.task.text_of, job.task.read(job.datasets.split("train")))
    assert first == second != third


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, (0, 0, 0)),
        ({"Model_dropout": 0.25}, (0.25, 0.25, 0)),
        ({"Model_attention_dropout": 0.25}, (0, 0.25, 0)),
        ({"Preference_disable_dropout": False}, (0.5, 0.125, 0.75)),
    ],
)
def test_dropout_is_off_unless_it_is_asked_for(zoo, settings, rates):
    model = zoo.model("gpt2", "causal_lm", resid_pdrop=0.5, attn_pdrop=0.125)
    chosen = {"Run_task": "preference", "Model_name": model, "Data_train": zoo.data("preference")}
    job = Job(jobs.config(chosen | settings, Model_lora_rank=2, Model_lora_dropout=0.75), "train")
    block = job.architecture.spec.body.block
    assert (block.output_dropout, block.attention_dropout, job.lora.dropout) == rates


def test_both_replies_keep_the_same_prompt_and_identical_pairs_are_counted(zoo, tmp_path):
    records = [
        {"prompt": "w1 w2 w3 w4 w5 w6 w7", "chosen": " w8", "rejected": " w9 w9 w9"},
        {"prompt": "w1", "chosen": " w2", "rejected": " w2"},
        {"prompt": "w1", "chosen": " w2" * 9 + " w3", "rejected": " w2" * 9 + " w4"},
    ]
    shown, summary = first_pair(zoo, tmp_path, records, Data_max_length=8)
    assert shown == "chosen: w1 w2 w6 w7⟦ w8 [SEP]⟧\nrejected: w1 w2 w6 w7⟦ w9 w9 w9 [SEP]⟧"
    assert "1 with identical replies" in summary and "1 with replies that are identical once cut" in summary
    with pytest.raises(UserError, match="nothing to learn.*Raise Data.max_length"):
        first_pair(zoo, tmp_path, records[1:], Data_max_length=8)


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        ({"prompt": "w1", "chosen": " w2"}, {}, 'needs the columns "prompt", "chosen" and "rejected"'),
        ({"ask": "w1", "chosen": "w2 w3", "rejected": "w4 w5"}, {}, 'no "prompt" column'),
        ({"prompt": "w9 w9"} | WHOLE, {}, '"prompt" would be left out'),
        ({"system": "w9", "chosen": "w1 w2", "rejected": "w1 w3"}, {}, '"system" would be left out'),
        ({"chosen": WHOLE["chosen"], "rejected": ASKED}, {}, "rejected conversation has no reply"),
        (WHOLE, {"Model_random_weights": True}, "no reference"),
        (WHOLE, {"Distillation_teacher": "any"}, "only these tasks take one"),
    ],
)
def test_what_is_refused(zoo, tmp_path, record, settings, message):
    with pytest.raises(UserError, match=message):
        first_pair(zoo, tmp_path, [record], **settings)
