"""Retrieval over a corpus, Matryoshka sizes and reranking, against sentence-transformers."""

import random

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer import evaluation, losses

import trainer
from tests.support import jobs, reference
from tests.support.sentence_models import checkpoint
from tests.support.zoo import sentence, write_jsonl
from tests.tasks.test_embedding import their_loss
from tests.tasks.test_rerankers import one_logit
from trainer.jobs.job import Job

E5 = "intfloat/e5-small-v2"
E5_PROMPTS = ("query: ", "passage: ")


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        ("embedding", losses.MultipleNegativesRankingLoss),
        pytest.param("scored", losses.CoSENTLoss, marks=pytest.mark.slow),
    ],
)
def test_three_matryoshka_steps_equal_sentence_transformers(zoo, tmp_path, kind, loss):
    start = checkpoint(zoo, tmp_path / "start", "mean")
    settings = zoo.job(kind, Model_name=start, Data_max_length=None, **reference.THREE_STEPS)
    ours = jobs.run(tmp_path / "run", settings, Training_micro_batch_size=2, Embedding_dimensions=[4, 16, 8])
    theirs = SentenceTransformer(start).eval()
    nested = losses.MatryoshkaLoss(theirs, loss(theirs), [16, 8, 4])
    records = zoo.records(kind)
    wanted = reference.three_steps(
        theirs, lambda places: their_loss(theirs, nested, [records[i] for i in places]), 21
    )
    reference.assert_same_training(ours, theirs[0].auto_model, wanted)


def assert_same_retrieval(tmp_path, model, records, documents, prompts, sizes):
    """Returns our scores. Each of the documents and each query is distinct."""
    settings = {"Run_task": "embedding", "Model_name": model, "Training_batch_size": 16}
    settings |= {"Embedding_query_prompt": prompts[0], "Embedding_document_prompt": prompts[1]}
    settings |= {"Data_eval": write_jsonl(tmp_path / "queries.jsonl", records), "Embedding_dimensions": sizes}
    corpus = write_jsonl(
        tmp_path / "corpus.jsonl", [{"_id": at, "text": text} for at, text in enumerate(documents)]
    )
    ours = jobs.run(tmp_path / "run", settings, "eval", Data_corpus=corpus, Embedding_recall_at=[1, 5, 20])
    relevant = {}
    for record in records:
        relevant.setdefault(record["anchor"], set()).add(record["positive"])
    scores = ours.json("eval.json")
    theirs = SentenceTransformer(model)
    for size in sizes:
        evaluator = evaluation.InformationRetrievalEvaluator(
            {query: query for query in relevant},
            {text: text for text in documents},
            relevant,
            precision_recall_at_k=[1, 5, 20],
            truncate_dim=size,
            query_prompt=prompts[0],
            corpus_prompt=prompts[1],
        )
        wanted = evaluator(theirs)
        for name in ("accuracy@1", "mrr@10", "ndcg@10", "recall@1", "recall@5", "recall@20"):
            own = name.replace("@", "_at_") + f"_dim_{size}" * (size != sizes[0])
            assert scores[own] == pytest.approx(wanted[f"cosine_{name}"], abs=1e-6), own
    assert scores["examples"] == len(records)
    return scores


def distinct_texts(rng, count):
    return list(dict.fromkeys(" ".join(sentence(rng, 3, 12)) for _ in range(count)))


def test_generated_queries_get_sentence_transformers_scores_on_a_corpus(zoo, tmp_path):
    rng = random.Random(0)
    documents = distinct_texts(rng, 90)
    records = [
        {"anchor": " ".join(text.split()[:2]), "positive": positive}
        for text in documents[:15]
        for positive in [text, *rng.sample(documents[15:], rng.randint(0, 2))]
    ]
    start = checkpoint(zoo, tmp_path / "start", "mean")
    scores = assert_same_retrieval(tmp_path, start, records, documents, ("w1 w2 ", "w3 "), [16, 6])
    assert 0 < scores["recall_at_5"] < scores["recall_at_20"] < 1


@pytest.mark.slow
def test_e5_gets_sentence_transformers_scores_and_matryoshka_loss(tmp_path):
    pairs = jobs.Output(jobs.ROOT / "docs/tasks/samples").lines("pairs.jsonl")[:16]
    records = [{name: pair[name] for name in ("anchor", "positive")} for pair in pairs]
    messages = (jobs.ROOT / "gin/samples/support_eval.csv").read_text().splitlines()[1:]
    documents = [record["positive"] for record in records] + messages
    scores = assert_same_retrieval(tmp_path, E5, records, documents, E5_PROMPTS, [384, 16])
    theirs = SentenceTransformer(E5).eval()
    nested = losses.MatryoshkaLoss(theirs, losses.MultipleNegativesRankingLoss(theirs), [384, 16])
    assert scores["loss"] == pytest.approx(their_loss(theirs, nested, records, E5_PROMPTS).item(), abs=1e-4)


@pytest.mark.slow
def test_training_searches_the_corpus_and_adds_the_positives_that_it_lacks(zoo, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\n".join(distinct_texts(random.Random(1), 200)))
    run = jobs.run(
        tmp_path / "run", zoo.job("embedding", shallow=True, Data_eval_share=0.3, Data_corpus=str(corpus))
    )
    assert run.json("eval.json")["recall_at_1"] < run.json("eval.json")["recall_at_100"]
    assert "of the positives are not in Data.corpus" in (tmp_path / "run/report.html").read_text()


def test_generated_candidates_get_sentence_transformers_reranking_scores(zoo, tmp_path):
    rng = random.Random(2)
    samples = [
        {
            "query": query,
            "positive": distinct_texts(rng, rng.randint(0, 3)),
            "negative": distinct_texts(rng, rng.randint(1, 14)),
        }
        for query in distinct_texts(rng, 9)
    ]
    records = [
        {"query": sample["query"], "passage": text, "label": label}
        for sample in samples
        for label, side in enumerate(("negative", "positive"))
        for text in sample[side]
    ]
    rng.shuffle(records)
    file = write_jsonl(tmp_path / "pairs.jsonl", records)
    model = one_logit(zoo, tmp_path / "model")
    settings = {
        "Model.name": model,
        "Data.eval": file,
        "Run.output_dir": tmp_path / "run",
        "Data.max_length": 64,
    }
    ours = trainer.run(trainer.load_config("gin/recipes/minilm_reranker.gin", settings), "eval")
    wanted = CrossEncoderRerankingEvaluator(samples)(CrossEncoder(model))
    assert {name: ours[name.replace("@", "_at_")] for name in wanted} == pytest.approx(wanted, abs=1e-6)

    settings |= {"Data.train": file, "Data.eval": None, "Data.eval_share": 0.3}
    sides = Job(
        trainer.load_config("gin/recipes/minilm_reranker.gin", settings), "train"
    ).datasets.for_training()
    trained, held = (
        np.array([records[at]["query"] for at in each.examples.column("examples/record")]) for each in sides
    )
    assert not np.isin(held, trained).any()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("embedding", {"Embedding_dimensions": [32, 8]}, "only 16 features"),
        ("embedding", {"Data_corpus": "corpus.txt"}, "needs queries"),
        ("scored", {"Data_corpus": "corpus.txt", "Data_eval_share": 0.3}, "has scored pairs"),
        ("classification", {"Data_corpus": "corpus.txt"}, "retrieves no documents"),
        ("classification", {"Classification_threshold": 0.3}, "for several labels"),
    ],
)
def test_a_setting_that_does_not_fit_is_refused(zoo, kind, settings, message):
    with pytest.raises(trainer.UserError, match=message):
        jobs.session(zoo.job(kind, shallow=True, **settings))
