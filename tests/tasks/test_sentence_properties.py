"""Generated checkpoints and records give the tokens, vectors, losses and scores of sentence-transformers."""

import random

import more_itertools
import numpy as np
import pytest
import tensorflow as tf
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

from tests.support import jobs
from tests.support.sentence_models import checkpoint, compute_step, edit, embed
from tests.support.zoo import sentence, write_jsonl
from trainer.hub.export import Export
from trainer.hub.files.json_files import write_json
from trainer.hub.sentence_transformers.layers import write_layer_weights
from trainer.jobs.job import Job

SIMILARITIES = ["cosine", "dot", "euclidean", "manhattan"]
ACTIVATIONS = [
    torch.nn.Identity,
    torch.nn.Tanh,
    torch.nn.ReLU,
    torch.nn.GELU,
    torch.nn.SiLU,
    torch.nn.Sigmoid,
]
SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 14))]


def draw_layers(rng, width):
    layers = []
    for kind in rng.choices(["Dense", "Dense", "LayerNorm", "Dropout", "Normalize"], k=rng.randint(0, 4)):
        if kind == "Dense":
            outputs = rng.choice([width, 12])
            options = {"bias": rng.random() < 0.5, "use_residual": rng.random() < 0.5}
            layers.append(
                modules.Dense(width, outputs, activation_function=rng.choice(ACTIVATIONS)(), **options)
            )
            width = outputs
        elif kind == "LayerNorm":
            layers.append(modules.LayerNorm(width))
            for weight in layers[-1].parameters():
                torch.nn.init.normal_(weight, 0.5, 0.2)
        else:
            layers.append(getattr(modules, kind)())
    return layers


def draw_checkpoint(zoo, folder, rng, seed):
    torch.manual_seed(seed)
    poolings = rng.sample(modules.Pooling.POOLING_MODES, rng.randint(1, 3))
    prompts = {name: f"w{rng.randrange(9)} W7 " for name in rng.sample(["query", "document", "topic"], 2)}
    # A decoder's first token knows nothing of the text.
    families = ["bert", "roberta"] if poolings == ["cls"] else ["bert", "roberta", "qwen3"]
    checkpoint(
        zoo,
        folder,
        poolings,
        *draw_layers(rng, 16 * len(poolings)),
        family=rng.choice(families),
        include_prompt=rng.random() < 0.5,
        prompts=prompts,
        default_prompt_name=rng.choice([None, *prompts]),
        similarity_fn_name=SIMILARITIES[seed % 4],
        truncate_dim=rng.choice([None, 9]),
    )
    edit(
        folder,
        "sentence_bert_config.json",
        do_lower_case=rng.random() < 0.5,
        max_seq_length=rng.randint(9, 30),
    )
    return str(folder)


def draw_text(rng):
    return " ".join(word.upper() if rng.random() < 0.2 else word for word in sentence(rng, 3, 20))


def compute_their_loss(theirs, columns, prompts, scores, scale):
    features = [
        theirs.preprocess(texts, prompt=prompt) for texts, prompt in zip(columns, prompts, strict=True)
    ]
    tokens = [
        [ids[mask > 0].tolist() for ids, mask in zip(each["input_ids"], each["attention_mask"], strict=True)]
        for each in features
    ]
    if scores:
        loss = losses.CoSENTLoss(theirs, scale, theirs.similarity_pairwise)
    else:
        loss = losses.MultipleNegativesRankingLoss(theirs, scale, theirs.similarity)
    return list(more_itertools.interleave(*tokens)), loss(features, torch.tensor(scores)).item()


@pytest.mark.parametrize("seed", SEEDS)
def test_generated_checkpoints_and_records(zoo, tmp_path, seed):
    rng = random.Random(seed)
    start = draw_checkpoint(zoo, tmp_path / "start", rng, seed)
    theirs = SentenceTransformer(start).eval()
    is_scored = (seed + seed // 4) % 3 == 2
    negatives = [f"negative_{number}" for number in range(rng.randint(0, 2))]
    names = ["sentence1", "sentence2"] if is_scored else ["anchor", "positive", *negatives]
    columns = [[draw_text(rng) for _ in range(6)] for _ in names]
    scores = [rng.randint(0, 9) / 2 for _ in range(6)] if is_scored else []
    table = dict(zip(names, columns, strict=True)) | ({"score": scores} if scores else {})
    records = [{name: cells[row] for name, cells in table.items()} for row in range(6)]
    settings = {"Model_name": start, "Data_train": write_jsonl(tmp_path / "rows.jsonl", records)}
    job = Job(jobs.config(settings, Run_task="embedding"), "train")
    model = jobs.loaded_model(job)

    default = theirs.prompts.get(theirs.default_prompt_name)
    sides = [theirs.prompts["query"], *[theirs.prompts["document"]] * (len(names) - 1)]
    outputs, loss = compute_step(job, model)
    is_unit = np.allclose(np.linalg.norm(outputs[0]["examples/embedding"]), 1)
    scale = 20 if theirs.similarity_fn_name == "cosine" or is_unit else 1
    tokens, wanted = compute_their_loss(theirs, columns, [default] * 2 if is_scored else sides, scores, scale)
    assert [output["tokens/ids"].tolist() for output in outputs] == tokens
    assert loss == pytest.approx(wanted, rel=1e-4, abs=1e-4)

    groups = job.task.read(job.datasets.split("train"))
    metrics = job.task.score(zip(groups, more_itertools.chunked(outputs, len(names)), strict=True)).metrics
    assert metrics["loss"] == pytest.approx(wanted, rel=1e-4, abs=1e-4)
    if is_scored:
        alike = theirs.similarity_pairwise(*map(theirs.encode, columns))
        assert metrics["pearson"] == pytest.approx(np.corrcoef(scores, alike)[0, 1], abs=1e-3)
    else:
        corpus = theirs.encode_document(list(more_itertools.flatten(columns[1:])))
        alike = theirs.similarity(theirs.encode_query(columns[0]), corpus)
        ranks = (alike >= alike.diag()[:, None]).sum(1)
        assert metrics["mrr_at_10"] == pytest.approx(((ranks <= 10) / ranks).mean().item())

    vectors = theirs.encode(columns[0])
    np.testing.assert_allclose(embed(job, columns[0], model), vectors, atol=5e-5)
    features = Job(jobs.config(settings, Run_task="features"), None)
    np.testing.assert_allclose(embed(features, columns[0], model), vectors, atol=5e-5)

    # The files of an export mean the same to that library as those that they came from.
    export = Export(job.starting_weights(model), lambda each: tf.convert_to_tensor(each).numpy())
    for pattern in ("*/*", "modules.json", "*sentence*.json"):
        for file in list((tmp_path / "start").glob(pattern)):
            file.unlink()
    for name, content in job.task.exported_files().items():
        write_json(tmp_path / "start" / name, content)
    write_layer_weights(tmp_path / "start", export)
    exported = SentenceTransformer(start)
    np.testing.assert_allclose(exported.encode(columns[0]), vectors, atol=5e-5)
    assert (exported.prompts, exported.similarity_fn_name) == (theirs.prompts, theirs.similarity_fn_name)
