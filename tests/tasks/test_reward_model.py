"""Reward models against TRL, and their exports against transformers."""

import random

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import trainer
from tests.support import jobs, layouts, reference
from tests.support.zoo import sentence, write_jsonl
from trainer.errors import UserError
from trainer.jobs.job import Job


def said(role, content):
    return {"role": role, "content": content}


def scorer(zoo, family="llama"):
    return zoo.model(family, "classification", shallow=True, id2label={0: "LABEL_0"})


def job(zoo, family="llama", **settings):
    own = {"Run_task": "reward_model", "Model_name": scorer(zoo, family)}
    return zoo.job("preference", "llama", shallow=True, **own | settings)


def trls_trainer(name, records, folder, **options):
    return trl.RewardTrainer(
        reference.load(name, "classification"),
        trl.RewardConfig(
            folder, use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False, **options
        ),
        train_dataset=datasets.Dataset.from_list(records),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
    )


@pytest.mark.parametrize(
    ("family", "centring"), [("llama", 0.1), pytest.param("gpt2", 0, marks=pytest.mark.slow)]
)
def test_three_steps_equal_trls(zoo, tmp_path, family, centring):
    """GPT-2 pads with its end token, so its score is that of the token before."""
    records = [record | {"margin": len(record["chosen"]) / 20} for record in zoo.records("preference")]
    settings = job(zoo, family, Data_train=write_jsonl(tmp_path / "pairs.jsonl", records))
    settings |= reference.THREE_STEPS | {"RewardModel_center_rewards_coefficient": centring}
    ours = jobs.run(tmp_path / "run", settings)
    theirs = trls_trainer(settings["Model_name"], records, tmp_path, center_rewards_coefficient=centring)

    def loss_of(places):
        batch = theirs.data_collator([theirs.train_dataset[place] for place in places])
        return theirs.compute_loss(theirs.model.train(), batch)

    reference.assert_same_training(
        ours, theirs.model, reference.three_steps(theirs.model, loss_of, len(records))
    )
    np.testing.assert_allclose(ours.column("reward_margin"), theirs._metrics["train"]["margin"], atol=2e-5)
    np.testing.assert_allclose(
        ours.column("reward_accuracy"), theirs._metrics["train"]["accuracy"], atol=1e-6
    )


def generated_record(rng, is_chat, is_implicit):
    def text():
        return " ".join(sentence(rng, 1, 5))

    prompt, chosen, rejected = text(), f" {text()}", f" {text()}"
    if is_chat:
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(0, 2) + ["user"]
        prompt = [said(role, text()) for role in roles]
        chosen, rejected = [said("assistant", text())], [said("assistant", text())]
    if is_implicit:
        return {"chosen": prompt + chosen, "rejected": prompt + rejected}
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("is_implicit", [False, True])
def test_generated_pairs_get_trls_tokens(zoo, tmp_path, is_chat, is_implicit):
    rng = random.Random(2 * is_chat + is_implicit)
    records = [generated_record(rng, is_chat, is_implicit) for _ in range(40)]
    settings = job(zoo, Data_train=write_jsonl(tmp_path / "pairs.jsonl", records), Data_max_length=None)
    ours = Job(jobs.config(settings), "train").datasets.dataset("train").examples.take(np.arange(40))
    theirs = trls_trainer(settings["Model_name"], records, tmp_path).train_dataset
    for example, wanted in zip(ours.one_by_one(), theirs, strict=True):
        assert example["tokens/ids"].tolist() == wanted["chosen_ids"] + wanted["rejected_ids"]
        assert example["examples/chosen_length"] == len(wanted["chosen_ids"])


def scores_in_transformers(folder, texts):
    model = reference.load(folder, "classification")
    batch = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        return model(**batch).logits[:, 0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head", "end"), [("llama", "causal_lm", "[SEP]"), ("bert", "classification", "")]
)
def test_a_new_head_learns_and_every_form_of_a_row_gets_transformers_score(zoo, tmp_path, family, head, end):
    records = [record | {"chosen": record["chosen"] + " w1"} for record in zoo.records("preference")]
    file = write_jsonl(tmp_path / "pairs.jsonl", records)
    settings = job(zoo, Model_name=zoo.model(family, head, shallow=True), Data_train=file, Data_eval=file)
    trained = jobs.run(tmp_path / "run", settings, Training_steps=20, Optimizer_learning_rate=1e-2)
    assert trained.json("eval.json")["reward_accuracy"] > 0.9

    model = trainer.load(trained.folder)
    chosen, rejected = scores_in_transformers(trained.model, [f"w2 w3 w4{end}", f"w2 w5{end}"])
    for row in ("w2 w3 w4", {"text": "w2 w3 w4"}, {"prompt": "w2", "completion": " w3 w4"}, ("w2", " w3 w4")):
        assert model.predict([row])[0]["label"] == pytest.approx(chosen, abs=1e-5)
    with pytest.raises(UserError, match='only "prompt" would be scored, without "mine"'):
        model.predict([{"prompt": "w2 w3", "mine": "w4"}])
    (line,) = model.predict([{"prompt": "w2", "chosen": " w3 w4", "rejected": " w5"}])
    assert line["scores"] == pytest.approx([chosen, rejected], abs=1e-5)
    lines = model.predict(["", "w1 " * 99])
    assert [line.get("truncated") for line in lines] == [None, True]
    if family == "llama":
        (wanted,) = scores_in_transformers(trained.model, ["user w2 [SEP] assistant w3 [SEP]"])
        (line,) = model.predict([said("user", "w2"), said("assistant", "w3")])
        assert line["label"] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_every_layout_gives_the_same_run(zoo, tmp_path):
    settings = job(zoo, Data_eval=zoo.data("preference", 7), Model_dropout=0.2, Model_lora_rank=2)
    plain = jobs.run(tmp_path / "plain", settings, Data_pack=False)
    layout = {"Hardware_cpu_replicas": 3, "Training_micro_batch_size": 1, "Hardware_static_shapes": True}
    layouts.assert_same_with(layout, settings, plain, tmp_path / "run")


@pytest.mark.parametrize("margin", [None, "wide", [1]])
def test_a_margin_that_is_no_number_is_refused_with_its_row(zoo, tmp_path, margin):
    first, second = zoo.records("preference", 2)
    file = write_jsonl(tmp_path / "pairs.jsonl", [first | {"margin": 1}, second | {"margin": margin}])
    with pytest.raises(UserError, match='line 2: "margin" is .* must be a number'):
        jobs.session(job(zoo, Data_train=file))


@pytest.mark.parametrize("head", ["causal_lm", "classification"])
def test_a_model_without_a_scalar_head_does_not_predict(zoo, head):
    settings = job(
        zoo, Model_name=zoo.model("llama", head, shallow=True), Data_predict=zoo.data("preference")
    )
    with pytest.raises(UserError, match="no trained head that gives one score"):
        Job(jobs.config(settings), "predict")
