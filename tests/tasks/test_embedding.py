"""Embeddings against sentence-transformers: its losses, its modules, its scores and its loader."""

import datasets
import numpy as np
import pytest
import tensorflow as tf
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import trainer
from tests.support import jobs, reference
from tests.support.sentence_models import checkpoint, edit, embed
from tests.support.storage_fixtures import *  # noqa: F403
from tests.support.zoo import write_jsonl
from trainer import storage
from trainer.jobs.job import Job
from trainer.tasks.embedding import scores as embedding_scores
from trainer.tasks.embedding.data import TextGroup
from trainer.tasks.embedding.false_negatives import TextKeys, digest_text
from trainer.tasks.embedding.losses import info_nce_loss

PROMPTS = {"query": "w1 w2 ", "document": "w3 "}


def their_loss(model, loss, records, prompts=("", "")):
    columns = [name for name in records[0] if name != "score"]
    features = [
        model.preprocess([record[name] for record in records], prompt=prompts[name != "anchor"] or None)
        for name in columns
    ]
    return loss(features, torch.tensor([record.get("score", 0.0) for record in records]))


@pytest.mark.parametrize(
    ("kind", "loss"), [("embedding", losses.MultipleNegativesRankingLoss), ("scored", losses.CoSENTLoss)]
)
def test_three_steps_equal_sentence_transformers(zoo, tmp_path, kind, loss):
    later = [modules.Dense(16, 8, use_residual=True), modules.LayerNorm(8)]
    start = checkpoint(zoo, tmp_path / "start", "mean", *later, prompts=PROMPTS, include_prompt=False)
    settings = zoo.job(kind, Model_name=start, Data_max_length=None, **reference.THREE_STEPS)
    ours = jobs.run(tmp_path / "run", settings, Training_micro_batch_size=2)
    theirs = SentenceTransformer(start).eval()
    records = zoo.records(kind)
    prompts = ("", "") if kind == "scored" else tuple(PROMPTS.values())
    wanted = reference.three_steps(
        theirs, lambda places: their_loss(theirs, loss(theirs), [records[i] for i in places], prompts), 21
    )
    reference.assert_same_training(ours, theirs[0].auto_model, wanted)

    exported = SentenceTransformer(ours.model)
    texts = [" ".join(map(str, record.values())) for record in records]
    np.testing.assert_allclose(exported.encode_query(texts), theirs.encode_query(texts), atol=1e-3)


@pytest.mark.parametrize(
    ("family", "pooling", "normalised", "include_prompt"),
    [
        ("bert", ("lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"), True, False),
        pytest.param("bert", "cls", False, True, marks=pytest.mark.slow),
        pytest.param("qwen3", "lasttoken", True, True, marks=pytest.mark.slow),
    ],
)
def test_a_checkpoints_modules_are_followed_exported_and_served(
    zoo, tmp_path, family, pooling, normalised, include_prompt
):
    later = [modules.Dense(16 if isinstance(pooling, str) else 96, 8), modules.Normalize()] * normalised
    start = checkpoint(
        zoo,
        tmp_path / "start",
        pooling,
        *later,
        family=family,
        prompts=PROMPTS,
        include_prompt=include_prompt,
    )
    edit(start, "sentence_bert_config.json", do_lower_case=pooling == "cls")
    texts = [record["text"] + record["text"].upper() for record in zoo.records("classification", 5)]
    settings = zoo.job("embedding", Model_name=start, Data_max_length=None, Training_steps=1)
    output = jobs.run(tmp_path / "run", settings, Optimizer_learning_rate=1e-5)
    wanted = SentenceTransformer(output.model).encode_query(texts)
    assert np.allclose(np.linalg.norm(wanted, axis=1), 1) == normalised
    assert np.abs(wanted - SentenceTransformer(start).encode_query(texts)).max() < 0.03

    file = write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in texts])
    settings |= {"Model_name": output.model, "Data_predict": file, "Embedding_prompt": "query"}
    found = [line["embedding"] for line in jobs.run(output.folder, settings, "predict").predictions]
    np.testing.assert_allclose(found, wanted, atol=2e-5)
    jobs.run(output.folder, settings, "export")
    served = tf.saved_model.load(output.path("saved_model/1"))
    np.testing.assert_allclose(
        served.signatures["serving_default"](text=tf.constant(texts))["embedding"], wanted, atol=2e-5
    )


@pytest.mark.slow
def test_the_gin_file_that_trains_also_exports_and_predicts(zoo, tmp_path):
    settings = zoo.job("embedding", shallow=True, Data_eval=zoo.data("scored"))
    assert tf.saved_model.contains_saved_model(jobs.run(tmp_path, settings, "export").path("saved_model/1"))
    lines = jobs.run(tmp_path, settings, "predict", Data_predict=zoo.data("embedding")).predictions
    anchors = [record["anchor"] for record in zoo.records("embedding")]
    # Other batches would round otherwise.
    same_batches = ["Run.task='embedding'", "Training.batch_size=8", "Data.max_length=32"]
    assert lines == trainer.load(settings["Model_name"], same_batches).predict(anchors)


@pytest.mark.slow
def test_a_plain_checkpoint_gets_the_mean_and_its_prefix_becomes_the_prompt(zoo, tmp_path):
    settings = zoo.job(
        "embedding", Model_name=zoo.model("bert", "masked_lm"), Data_prefix="w7 ", Training_steps=1
    )
    output = jobs.run(tmp_path, settings)
    exported = SentenceTransformer(output.model)
    tokens = exported.tokenizer("w7 w8 w9", return_tensors="pt")
    mean = exported[0].auto_model.eval()(**tokens).last_hidden_state.mean(1)
    np.testing.assert_allclose(exported.encode(["w8 w9"]), mean.detach(), atol=1e-5)


def test_the_scores_equal_that_librarys_evaluators(zoo, tmp_path):
    start = checkpoint(zoo, tmp_path / "start")
    theirs = SentenceTransformer(start).eval()
    records = zoo.records("embedding", 30)
    records[17]["anchor"] = records[3]["anchor"]  # which then has two positives, in different steps
    settings = zoo.job("embedding", Model_name=start, Data_max_length=None)
    file = write_jsonl(tmp_path / "search.jsonl", records)
    ours = jobs.run(tmp_path / "search", settings, "eval", Data_eval=file).json("eval.json")
    relevant = {}
    for record in records:
        relevant.setdefault(record["anchor"], set()).add(record["positive"])
    corpus = {text: text for record in records for name, text in record.items() if name != "anchor"}
    wanted = evaluation.InformationRetrievalEvaluator({query: query for query in relevant}, corpus, relevant)(
        theirs
    )
    for name in ("accuracy_at_1", "mrr_at_10", "ndcg_at_10"):
        assert 0 < ours[name] == pytest.approx(wanted["cosine_" + name.replace("_at_", "@")])
    loss = losses.MultipleNegativesRankingLoss(theirs)
    steps = [records[start : start + 8] for start in range(0, 30, 8)]
    total = sum(their_loss(theirs, loss, step).item() * len(step) for step in steps)
    assert (ours["examples"], ours["loss"]) == (30, pytest.approx(total / 30, rel=1e-5))

    ours = jobs.run(tmp_path / "pairs", settings, "eval", Data_eval=zoo.data("scored")).json("eval.json")
    columns = zip(*(record.values() for record in zoo.records("scored")), strict=True)
    wanted = evaluation.EmbeddingSimilarityEvaluator(*map(list, columns))(theirs)
    assert ours["spearman"] == pytest.approx(wanted["spearman_cosine"], abs=1e-6)


def retrieval_scores(groups, embed):
    """With an uncased tokenizer."""
    vectors = [np.array(list(map(embed, group.texts)), np.float32) for group in groups]
    keys = [[TextKeys(digest_text(text), text.lower().encode()) for text in group.texts] for group in groups]
    return embedding_scores.retrieval_scores(groups, vectors, keys, "cosine").metrics


def test_a_model_that_gives_every_text_one_vector_finds_nothing():
    groups = [TextGroup([f"q{number}", f"d{number}"], None, "") for number in range(12)]
    assert set(retrieval_scores(groups, lambda text: [0.5] * 4).values()) == {0}


def test_an_anchor_does_not_retrieve_itself_and_copies_do_not_tie():
    vectors = {"a": [1, 0, 0], "b": [1, 0.2, 0], "c": [0, 0, 1], "d": [0, 0.2, 1]}
    groups = [TextGroup(list(pair), None, "") for pair in ("ab", "ba", "aB", "cd", "Dc")]
    assert set(retrieval_scores(groups, lambda text: vectors[text.lower()]).values()) == {1}


def test_rows_with_fewer_negatives_add_no_empty_candidates():
    vectors = tf.math.l2_normalize(np.random.default_rng(0).normal(size=(3, 3, 4)).astype(np.float32), -1)
    present = np.array([[1, 1, 1], [1, 1, 0], [0, 0, 0]], bool)
    candidates = torch.tensor(vectors.numpy()[[0, 1, 0], [1, 1, 2]])
    logits = 20 * torch.tensor(vectors.numpy()[:2, 0]) @ candidates.T
    wanted = torch.nn.functional.cross_entropy(logits, torch.arange(2), reduction="sum")
    found = info_nce_loss(vectors, tf.constant(present), tf.zeros([3, 6], bool), "cosine", 20)
    assert float(found) == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.slow
def test_copies_are_no_negatives_on_any_layout(zoo, tmp_path):
    records = [{"anchor": f"w{number % 6}", "positive": f"w2{number % 4} w9"} for number in range(8)]
    start = checkpoint(zoo, tmp_path / "start", "mean", modules.Dense(16, 8), similarity_fn_name="euclidean")
    settings = zoo.job(
        "embedding", Model_name=start, Data_train=write_jsonl(tmp_path / "rows.jsonl", records)
    )
    layout = {"Hardware_cpu_replicas": 2}
    output = jobs.run(
        tmp_path / "run", settings | layout, Training_steps=1, Training_micro_batch_size=1, Model_dropout=0.0
    )
    theirs = SentenceTransformer(start)
    anchors, positives = ([record[name] for record in records] for name in ("anchor", "positive"))
    logits = theirs.similarity(theirs.encode(anchors), theirs.encode(positives))
    pairs = set(zip(anchors, positives, strict=True))
    is_positive = torch.tensor([[(anchor, text) in pairs for text in positives] for anchor in anchors])
    logits[is_positive & ~torch.eye(8, dtype=torch.bool)] = -torch.inf
    wanted = torch.nn.functional.cross_entropy(logits, torch.arange(8))
    assert output.losses == [pytest.approx(wanted.item(), abs=1e-4)]


@pytest.mark.slow
def test_an_adapter_and_its_modules_go_through_a_bucket(zoo, tmp_path, remote):
    start = checkpoint(zoo, tmp_path / "start", "cls", modules.Dense(16, 8), modules.Normalize())
    datasets.DatasetDict({"train": datasets.Dataset.from_list(zoo.records("embedding"))}).save_to_disk(
        tmp_path / "saved"
    )
    for name in storage.list_files(str(tmp_path / "saved")):
        storage.write_bytes(f"{remote}/data/{name}", (tmp_path / "saved" / name).read_bytes())
    settings = zoo.job("embedding", Model_name=start, Model_lora_rank=2, Data_train=f"{remote}/data")
    output = jobs.run(f"{remote}/run", settings, Optimizer_learning_rate=0.05)
    (found,) = trainer.load(output.folder).predict(["w1 w2"])
    theirs = SentenceTransformer(start)
    assert np.abs(theirs.encode("w1 w2") - found["embedding"]).max() > 1e-2
    for folder in ("model", "adapter"):
        exported = SentenceTransformer(str(storage.local_copy(output.path(folder))))
        np.testing.assert_allclose(found["embedding"], exported.encode("w1 w2"), atol=1e-5)
        assert not torch.allclose(exported[2].linear.weight, theirs[2].linear.weight, atol=1e-2)
    on_base = Job(jobs.config(settings, Model_lora_rank=None, Model_adapter=output.path("adapter")), None)
    np.testing.assert_allclose(embed(on_base, ["w1 w2"]), [found["embedding"]], atol=1e-5)
