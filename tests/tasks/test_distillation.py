"""Distillation against a plain PyTorch loop, and the teachers that are refused."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch
import transformers
from torch.nn import functional

from tests.support import jobs, reference
from tests.support.zoo import LABELS, write_jsonl
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.layers.vocabulary_loss import Scoring, summed_divergence

WEIGHT = 0.7
TEMPERATURE = 3.0


def relabelled(model, folder, names, **more):
    config = shutil.copytree(model, folder) / "config.json"
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: row for row, name in enumerate(names)}}
    config.write_text(json.dumps(json.loads(config.read_text()) | labels | more))
    return str(folder)


def logits_and_labels(model, tokenizer, task, record):
    """A row for each thing that is predicted."""
    if task == "classification":
        inputs = tokenizer(record["text"], return_tensors="pt")
        return model(**inputs).logits, [LABELS[task].index(record["label"])]
    if task == "tagging":
        inputs = tokenizer(record["tokens"], is_split_into_words=True, return_tensors="pt")
        firsts = [inputs.word_ids().index(word) for word in range(len(record["tokens"]))]
        return model(**inputs).logits[0, firsts], [LABELS[task].index(tag) for tag in record["tags"]]
    prompt, target = (tokenizer(record[part])["input_ids"] for part in ("prompt", "target"))
    target.append(tokenizer.eos_token_id)
    logits = model(torch.tensor([prompt + target])).logits
    return logits[0, len(prompt) - 1 : -1, : len(tokenizer)], target


@pytest.mark.parametrize(
    ("task", "family", "changes"),
    [
        ("classification", "qwen2", {}),  # with another tokenizer
        pytest.param("tagging", "distilbert", {}, marks=pytest.mark.slow),
        # This one has capped logits and a padded table.
        pytest.param("causal_lm", "gemma2", {"vocab_size": 64}, marks=pytest.mark.slow),
    ],
)
def test_three_steps_equal_a_plain_loops(zoo, tmp_path, task, family, changes):
    records = zoo.records(task)
    teacher = zoo.model(family, task, **changes)
    order = slice(None)
    if task == "causal_lm":
        records = [record | {"target": " " + record["target"]} for record in records]
    else:
        order = [1, 2, 0]
        names = [LABELS[task][row].upper() for row in (2, 0, 1)]
        teacher = relabelled(teacher, tmp_path / "teacher", names)
    if family == "qwen2":  # whose tokens are single letters, and whose positions end at 66
        records = [record | {"text": record["text"][:40]} for record in records]
    settings = zoo.job(task, shallow=True, **reference.THREE_STEPS) | {
        "Data_train": write_jsonl(tmp_path / "rows.jsonl", records),
        "Data_max_length": 60,
        "Distillation_teacher": teacher,
        "Distillation_weight": WEIGHT,
        "Distillation_temperature": TEMPERATURE,
    }
    ours = jobs.run(tmp_path / "run", settings)
    student, frozen = (
        (reference.load(folder, task), transformers.AutoTokenizer.from_pretrained(folder))
        for folder in (settings["Model_name"], teacher)
    )

    def loss_of(places):
        own, labels = zip(*(logits_and_labels(*student, task, records[i]) for i in places), strict=True)
        wanted = torch.cat([logits_and_labels(*frozen, task, records[i])[0] for i in places]).detach()[
            :, order
        ]
        own = torch.cat(own)
        softened = [functional.log_softmax(each / TEMPERATURE, -1) for each in (own, wanted)]
        divergence = functional.kl_div(*softened, log_target=True, reduction="batchmean")
        hard = functional.cross_entropy(own, torch.tensor(sum(labels, [])))
        return (1 - WEIGHT) * hard + WEIGHT * TEMPERATURE**2 * divergence

    reference.assert_same_training(ours, student[0], reference.three_steps(student[0], loss_of, len(records)))
    np.testing.assert_allclose(
        np.add(ours.column("task_loss"), ours.column("distillation_loss")), ours.losses, rtol=1e-5
    )


@pytest.mark.parametrize(
    ("task", "label"), [("classification", "label"), pytest.param("tagging", "tags", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_with_a_weight_of_one_the_file_needs_no_labels(zoo, tmp_path, task, label):
    bare = [{name: value for name, value in record.items() if name != label} for record in zoo.records(task)]
    settings = zoo.job(
        task, Model_name=zoo.model("bert", "masked_lm", shallow=True), Data_eval=zoo.data(task, 7)
    )
    settings |= {"Distillation_teacher": zoo.model("distilbert", task), "Distillation_weight": 1.0}
    ours = jobs.run(tmp_path / "bare", settings, Data_train=write_jsonl(tmp_path / "bare.jsonl", bare))
    jobs.assert_same_run(ours, jobs.run(tmp_path / "labelled", settings), 0)
    assert list(ours.json("model/config.json")["id2label"].values()) == LABELS[task]
    # The same gin file serves the other modes, in which there is no teacher.
    again = jobs.run(tmp_path / "again", settings, "eval", Model_name=ours.model, Distillation_teacher="gone")
    assert again.json("eval.json")["loss"] == pytest.approx(ours.json("eval.json")["loss"])


@pytest.mark.slow
def test_a_teacher_of_several_labels_teaches_each_as_a_choice_of_two(zoo, tmp_path):
    kind = {"problem_type": "multi_label_classification"}
    teacher = relabelled(zoo.model("distilbert"), tmp_path / "teacher", LABELS["classification"], **kind)
    settings = zoo.job(rows=5, shallow=True, Distillation_teacher=teacher, Distillation_weight=1.0)
    ours = jobs.run(tmp_path / "run", settings, Model_dropout=0.0, Training_steps=1)
    texts = [record["text"] for record in zoo.records("classification", 5)]
    inputs = transformers.AutoTokenizer.from_pretrained(teacher)(texts, padding=True, return_tensors="pt")
    choices = [
        torch.distributions.Bernoulli(logits=reference.load(folder, "classification")(**inputs).logits / 2)
        for folder in (teacher, settings["Model_name"])
    ]
    assert ours.losses == [
        pytest.approx(4 * torch.distributions.kl_divergence(*choices).mean().item(), abs=1e-5)
    ]


def test_a_student_padded_further_learns_to_leave_its_spare_rows_alone():
    rng = np.random.default_rng(0)
    shapes = [(5, 4), (9, 4), (5, 4), (7, 4)]
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    ours = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(ours[:2])
        loss = summed_divergence(Scoring(*ours[:2]), Scoring(*ours[2:]), tf.range(5), 2.0, tf.constant(1.0))

    hidden, table, teachers_hidden, teachers_table = (torch.tensor(each).requires_grad_() for each in arrays)
    wanted = functional.pad((teachers_hidden @ teachers_table.T / 2).softmax(-1), (0, 2)).detach()
    theirs = functional.kl_div((hidden @ table.T / 2).log_softmax(-1), wanted, reduction="sum")
    theirs.backward()
    assert float(loss) == pytest.approx(theirs.item(), rel=1e-5)
    for found, expected in zip(tape.gradient(loss, ours[:2]), (hidden, table), strict=True):
        np.testing.assert_allclose(found, expected.grad, atol=1e-5)


def test_either_table_may_be_padded_further_but_both_must_cover_the_tokenizer(zoo):
    student = {"Model_name": zoo.model("llama", "causal_lm", vocab_size=64)}
    assert job_with(zoo, zoo.model("llama", "causal_lm"), "causal_lm", **student).teacher
    with pytest.raises(UserError, match="a vocabulary of 50 tokens"):
        job_with(zoo, zoo.model("llama", "causal_lm", vocab_size=50), "causal_lm", **student)


def job_with(zoo, teacher, task="classification", **settings):
    return Job(jobs.config(zoo.job(task, Distillation_teacher=teacher, **settings)), "train")


def test_numbers_stand_for_the_teachers_rows_and_a_class_that_the_file_lacks_is_kept(zoo, tmp_path, caplog):
    teacher = zoo.model("distilbert")
    fresh = {"Model_name": zoo.model("bert", "masked_lm")}
    numbered = write_jsonl(
        tmp_path / "numbers.jsonl", [{"text": f"w1 w{n}", "label": n % 3} for n in range(9)]
    )
    assert job_with(zoo, teacher, Data_train=numbered, **fresh).task.teachers_rows == [0, 1, 2]
    assert "0 is its blue, 1 is its green, 2 is its red" in caplog.text
    two = write_jsonl(
        tmp_path / "two.jsonl", [each for each in zoo.records("classification") if each["label"] != "green"]
    )
    assert job_with(zoo, teacher, Data_train=two, **fresh).task.classes() == LABELS["classification"]


def test_teachers_that_do_not_fit_are_refused_before_training(zoo, tmp_path):
    with pytest.raises(UserError, match="blue, green, red, but those of .* are cat, dog, red"):
        job_with(zoo, relabelled(zoo.model(), tmp_path / "other", ["cat", "dog", "red"]))
    with pytest.raises(UserError, match=r"Distillation.teacher.*no trained classification head"):
        job_with(zoo, zoo.model("bert", "masked_lm"))
    for task in ("tagging", "causal_lm"):
        with pytest.raises(UserError, match="another vocabulary"):
            job_with(zoo, zoo.model("qwen2", task), task)
    with pytest.raises(UserError, match="other special tokens"):
        job_with(zoo, zoo.model("llama", "tagging"), "tagging")
    with pytest.raises(UserError, match="takes at most 16 tokens"):
        job_with(zoo, zoo.model("llama", "causal_lm", max_position_embeddings=16), "causal_lm")
