"""What each of the other tasks encodes, scores and predicts."""

import json
import math
import random

import numpy as np
import pytest
import sacrebleu
import seqeval.metrics
import torch

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.jobs.job import Job
from trainer.metrics import squad
from trainer.metrics.entities import EntityCounts
from trainer.tasks.parts import Batching, get_part

IDS = {word: index for index, word in enumerate(tiny.VOCABULARY)}


def encoded(settings, epoch=0, split="train", **more):
    job = Job(jobs.config(settings, **more), "train")
    dataset = job.datasets.dataset(split)
    examples = dataset.examples.take(np.arange(len(dataset.examples)))
    return list(get_part(job.task, Batching).collate(examples, dataset.split, epoch).one_by_one())


def words(ids):
    return " ".join(tiny.VOCABULARY[each] for each in ids)


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_scores_equal_seqevals(prefixes):
    rng = random.Random(0)
    tags = ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("person", "creative-work"))]
    true = [rng.choices(tags, k=rng.randint(1, 12)) for _ in range(300)]
    predicted = [[tag if rng.random() < 0.7 else rng.choice(tags) for tag in sentence] for sentence in true]
    counts = EntityCounts()
    for pair in zip(true, predicted, strict=True):
        counts.add(*pair)
    wanted = seqeval.metrics.classification_report(true, predicted, output_dict=True)
    assert counts.scores()["f1"] == pytest.approx(seqeval.metrics.f1_score(true, predicted))
    for kind, ours in counts.scores()["per_class"].items():
        assert list(ours.values()) == pytest.approx(list(wanted[kind].values()))


def test_a_words_first_piece_carries_its_tag_and_long_sentences_lose_no_word(zoo, tmp_path):
    path = tmp_path / "train.conll"
    path.write_text("w1s\tB-x\nw2\tI-x\n\t\n" + "w3ing\tO\n" * 40)
    settings = zoo.job("tagging", Data_train=str(path), Data_eval=str(path), Data_predict=str(path))
    first, *rest = encoded(settings)
    assert words(first["tokens/ids"]) == "[CLS] w1 ##s w2 [SEP]" and first["tokens/labels"].tolist() == [
        -1,
        0,
        -1,
        1,
        -1,
    ]
    assert len(rest) == 3
    tags = [line["tags"] for line in jobs.run(tmp_path, settings, "predict").predictions]
    logits = reference.load(settings["Model_name"], "tagging")(
        torch.tensor(first["tokens/ids"][None].copy())
    ).logits[0]
    assert (
        tags[0] == [tiny.LABELS["tagging"][best] for best in logits[[1, 3]].argmax(-1)] and len(tags[1]) == 40
    )
    scores = jobs.run(tmp_path, settings, "eval").json("eval.json")
    assert scores["examples"] == 2 and scores["f1"] == seqeval.metrics.f1_score(
        [["B-x", "I-x"], ["O"] * 40], tags
    )


@pytest.mark.parametrize(
    ("answer", "accepted", "wanted"),
    [
        ("The Denver Broncos.", ["Denver  Broncos"], (1, 1)),
        ("1,000 x-rays", ["1000 xrays"], (1, 1)),
        ("Albert Einstein", ["Einstein", "a clerk"], (0, 2 / 3)),
        ("cat cat dog", ["cat bird"], (0, 0.4)),
        ("theatre", ["atre"], (0, 0)),
        ("", [], (1, 1)),
        ("something", [], (0, 0)),
        ("", ["something"], (0, 0)),
    ],
)
def test_squad_scores_follow_its_definition(answer, accepted, wanted):
    assert squad.match(answer, accepted) == pytest.approx(wanted)


def test_questions_are_learnt_across_windows_and_unanswerable_ones_left_empty(zoo, tmp_path):
    context = " ".join(tiny.WORDS[:44])
    answers = {"w45": "w2 w3", "w46": "w40", "w47": None}
    questions = [
        {"id": question, "question": f"{question} ?", "is_impossible": not answer}
        | {"answers": [{"text": answer, "answer_start": context.index(answer)}] if answer else []}
        for question, answer in answers.items()
    ]
    path = tmp_path / "squad.json"
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": context, "qas": questions}]}]}))
    settings = zoo.job(
        "question_answering", Data_train=str(path), Data_eval=str(path), Data_predict=str(path)
    )
    settings |= {"Data_max_length": 24, "QuestionAnswering_stride": 4, "Model_dropout": 0.0}
    windows = encoded(settings)
    wanted = tiny.tokenizer("bert")(
        "w45 ?", context, truncation="only_second", max_length=24, stride=4, return_overflowing_tokens=True
    )
    assert [each["tokens/ids"].tolist() for each in windows[:3]] == wanted["input_ids"]
    marked = [
        words(each["tokens/ids"][each["examples/ends"][0] : each["examples/ends"][1] + 1]) for each in windows
    ]
    assert marked == ["w2 w3", *["[CLS]"] * 4, "w40", *["[CLS]"] * 3]

    output = jobs.run(
        tmp_path / "run",
        settings,
        Training_steps=150,
        Training_eval_every=150,
        Training_batch_size=9,
        Optimizer_learning_rate=0.01,
    )
    assert {name: output.json("eval.json")[name] for name in ("examples", "exact_match", "f1")} == {
        "examples": 3,
        "exact_match": 1,
        "f1": 1,
    }
    predictions = jobs.run(tmp_path / "run", settings, "predict", Model_name=output.model).predictions
    assert [line["answer"] for line in predictions] == ["w2 w3", "w40", ""]


def test_masks_are_new_each_epoch_at_berts_rates_and_fixed_in_evaluation(zoo):
    settings = zoo.job("masked_lm", rows=600, Data_eval=zoo.data("text", 21), Data_max_length=62)
    first, second = encoded(settings), encoded(settings, epoch=1)
    assert all(len(each["picks/positions"]) == 9 for each in first[:-1])
    assert not any(
        np.array_equal(a["picks/positions"], b["picks/positions"])
        for a, b in zip(first[:-1], second, strict=False)
    )
    labels = np.concatenate([each["picks/labels"] for each in first])
    shown = np.concatenate([each["tokens/ids"][each["picks/positions"]] for each in first])
    assert labels.min() >= len(tiny.SPECIAL)
    assert (np.mean(shown == IDS["[MASK]"]), np.mean(shown == labels)) == pytest.approx((0.8, 0.1), abs=0.03)
    once, again = (encoded(settings, seed, "eval", Run_seed=seed) for seed in (0, 1))
    assert all(np.array_equal(a["tokens/ids"], b["tokens/ids"]) for a, b in zip(once, again, strict=True))


@pytest.mark.parametrize(("family", "objective"), [("albert", "sentence_order"), ("bert", "next_sentence")])
@pytest.mark.slow
def test_a_sentence_objective_has_true_labels_and_a_logged_loss(zoo, tmp_path, family, objective):
    path = tmp_path / "counting.txt"
    path.write_text("".join(f"w{line} w{line} w{line} .\n" for line in range(48)))
    settings = zoo.job("pretraining", family, Data_train=str(path), Data_eval=str(path), Data_max_length=11)
    settings |= {"MaskedLM_sentence_objective": objective, "Training_steps": 2}
    examples = encoded(settings, MaskedLM_mask_rate=0.0)
    for each in examples:
        each["tokens/ids"][each["picks/positions"]] = each["picks/labels"]
        assert each["examples/labels"] == (each["tokens/ids"][6] != each["tokens/ids"][1] + 1)
        assert each["tokens/types"].tolist() == [0] * 6 + [1] * 5
    assert len(examples) == 24 and 6 < sum(each["examples/labels"] for each in examples) < 18
    for line in (*(output := jobs.run(tmp_path / "run", settings)).lines(), output.json("eval.json")):
        assert line["loss"] == pytest.approx(line["masked_lm_loss"] + line[f"{objective}_loss"])


def test_masked_lm_fills_masks_as_pytorch_does(zoo, tmp_path):
    (tmp_path / "texts.txt").write_text("w1 [MASK] w2 [MASK]\nw3\n")
    settings = zoo.job("masked_lm", Data_predict=str(tmp_path / "texts.txt"))
    filled, untouched = jobs.run(tmp_path, settings, "predict").predictions
    ids = torch.tensor([tiny.tokenizer("bert")("w1 [MASK] w2 [MASK]")["input_ids"]])
    best = words(
        reference.load(settings["Model_name"], "masked_lm")(ids).logits[0, [2, 4]].argmax(-1)
    ).split()
    assert (filled["text"], untouched["text"]) == (f"w1 {best[0]} w2 {best[1]}", "w3")


def test_perplexity_on_blocks_equals_pytorchs(zoo, tmp_path):
    settings = zoo.job("causal_lm", Data_eval=zoo.data("text"))
    scores = jobs.run(tmp_path, settings, "eval").json("eval.json")
    blocks = torch.tensor(
        tiny.tokenizer("gpt2")(jobs.Path(settings["Data_eval"]).read_text())["input_ids"]
    ).split(32)
    model = reference.load(settings["Model_name"], "causal_lm")
    total = sum(model(block[None], labels=block[None]).loss.item() * (len(block) - 1) for block in blocks)
    assert scores["examples"] == len(blocks)
    assert scores["perplexity"] == pytest.approx(
        math.exp(total / sum(len(block) - 1 for block in blocks)), rel=1e-5
    )


def test_the_target_and_its_end_token_are_trained_though_that_is_also_the_pad_token(zoo, tmp_path):
    records = [{"prompt": "w1 w2", "target": "w3"}, {"prompt": "w4 " * 40 + "w5", "target": "w6 w7"}]
    short, long = encoded(
        zoo.job("causal_lm", Data_train=tiny.write_jsonl(tmp_path / "train.jsonl", records))
    )
    assert words(short["picks/labels"]) == "w3 [SEP]" and short["picks/positions"].tolist() == [1, 2]
    assert words(long["tokens/ids"][-4:]) == "w5 w6 w7 [SEP]" and len(long["tokens/ids"]) == 32


def test_only_the_assistants_turns_of_a_chat_are_trained(zoo, tmp_path):
    turns = [{"role": ["user", "assistant"][turn % 2], "content": f"w{turn} w9"} for turn in range(4)]
    path = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    settings = zoo.job("causal_lm", "llama", Data_train=path, Data_predict=path)
    (example,), (prompt,) = encoded(settings), encoded(settings, split="predict")
    assert example["tokens/ids"].tolist() == tiny.tokenizer("llama").apply_chat_template(turns)["input_ids"]
    assert words(example["picks/labels"]) == "w1 w9 [SEP] w3 w9 [SEP]"
    assert words(prompt["tokens/ids"]).endswith("user w2 w9 [SEP] assistant")


@pytest.mark.slow
def test_seq2seq_reads_aligned_files_and_scores_its_own_predictions(zoo, tmp_path):
    records, source, target = zoo.records("seq2seq"), tmp_path / "source.txt", tmp_path / "target.txt"
    source.write_text("\n".join(record["prompt"] for record in records))
    target.write_text("\n".join(record["target"] for record in records) + "\n")
    settings = zoo.job(
        "seq2seq", "bart", Data_predict=str(source), Training_eval_every=100, Training_steps=100
    )
    settings |= {
        f"Data_{split}{side}": str(path)
        for split in ("train", "eval")
        for side, path in (("", source), ("_target", target))
    }
    output = jobs.run(tmp_path / "run", settings, Optimizer_learning_rate=0.02, Model_dropout=0.0)
    texts = [
        line["text"]
        for line in jobs.run(tmp_path / "run", settings, "predict", Model_name=output.model).predictions
    ]
    references, scores = [[record["target"] for record in records]], output.json("eval.json")
    assert (
        scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(texts, references).score)
        and scores["chrf"] > 10
    )
    assert (
        scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(texts, references).score)
        and 0 < scores["rougeL"] <= 1
    )
    target.write_text("w1\n")
    with pytest.raises(trainer.UserError, match="source.txt line 2 has no partner"):
        jobs.run(tmp_path / "other", settings)


@pytest.mark.parametrize(
    ("family", "pooling"), [("bert", "none"), ("albert", "mean"), ("roberta", "first"), ("llama", "last")]
)
def test_features_equal_pytorchs_hidden_states(zoo, tmp_path, family, pooling):
    settings = zoo.job(
        "features",
        family,
        Data_predict=zoo.data(rows=5),
        Features_layers=[0, 1, -1],
        Features_pooling=pooling,
    )
    model = reference.load(settings["Model_name"], "features")
    for record, line in zip(
        zoo.records("classification", 5), jobs.run(tmp_path, settings, "predict").predictions, strict=True
    ):
        states = model(
            torch.tensor([tiny.tokenizer(family)(record["text"])["input_ids"]]), output_hidden_states=True
        )
        vectors = torch.cat(states.hidden_states, -1)[0].detach()
        wanted = {"none": vectors, "mean": vectors.mean(0), "first": vectors[0], "last": vectors[-1]}[pooling]
        np.testing.assert_allclose(line["embedding"], wanted, atol=1e-5)
    with pytest.raises(trainer.UserError, match="--mode=predict"):
        jobs.run(tmp_path, settings)


def test_a_file_of_targets_is_never_ignored(zoo, tmp_path):
    (tmp_path / "prompts.txt").write_text("w1 w2\n")
    (tmp_path / "targets.txt").write_text("w3\n")
    paths = {"Data_train": str(tmp_path / "prompts.txt"), "Data_train_target": str(tmp_path / "targets.txt")}
    assert words(encoded(zoo.job("causal_lm", **paths))[0]["picks/labels"]) == "w3 [SEP]"
    with pytest.raises(trainer.UserError, match="Data.train_target is set"):
        encoded(zoo.job("masked_lm", **paths))
