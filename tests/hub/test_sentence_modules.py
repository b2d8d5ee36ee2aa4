"""What sentence-transformers stores beside a model or an adapter is followed, or refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.numpy
from sentence_transformers.sentence_transformer import modules

from tests.support import jobs
from tests.support.sentence_models import build, checkpoint, edit, embed
from tests.support.tokenizing import Encoded
from tests.support.zoo import write_jsonl
from trainer.errors import UserError
from trainer.jobs.job import Job

MODEL_CONFIG = "config_sentence_transformers.json"
TEXT_CONFIG = "sentence_bert_config.json"
SEARCH = {"search_query": "w1 ", "search_document": "w2 ", "clustering": "w3 "}


@pytest.fixture(scope="module")
def saved(zoo, tmp_path_factory):
    return checkpoint(zoo, tmp_path_factory.mktemp("saved"), "cls", modules.Dense(16, 8), modules.Normalize())


@pytest.fixture
def start(saved, tmp_path):
    return shutil.copytree(saved, str(tmp_path / "start"))


def open_task(start, task="embedding", **settings):
    return Job(jobs.config({"Run_task": task, "Model_name": start}, **settings), None).task


@pytest.mark.parametrize(
    ("prompts", "default", "settings", "wanted"),
    [
        ({"query": "", "document": ""} | SEARCH, "clustering", {}, ("w1 ", "w2 ")),
        ({"query": "w1 ", "document": "", "passage": "w2 "}, None, {}, ("w1 ", "w2 ")),
        ({"retrieval.query": "w1 ", "retrieval.passage": "w2 "}, None, {}, ("w1 ", "w2 ")),
        ({"query": "w1 "}, "query", {}, ("w1 ", "")),
        ({"topic": "w3 "}, "topic", {}, ("w3 ", "w3 ")),
        (SEARCH, None, {"Embedding_query_prompt": "w4 ", "Embedding_document_prompt": ""}, ("w4 ", "")),
        (SEARCH, None, {"Data_prefix": "w4 "}, ("w4 ", "w4 ")),
    ],
)
def test_each_side_gets_its_prompt_and_the_export_keeps_it(
    start, tmp_path, prompts, default, settings, wanted
):
    edit(start, MODEL_CONFIG, prompts=prompts, default_prompt_name=default)
    records = [{"query": "w5", "passage": "w6", "relevant": relevant} for relevant in (0, 1)]
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    encoded = Encoded({"Run_task": "embedding", "Model_name": start} | settings, file)
    task = encoded.job.task
    assert list(map(task.encoder.decode, encoded.column("tokens/ids")[:2])) == [
        wanted[0] + "w5",
        wanted[1] + "w6",
    ]
    exported = task.exported_files()[MODEL_CONFIG]
    assert (exported["prompts"]["query"], exported["prompts"].get("document", "")) == wanted
    edit(start, MODEL_CONFIG, **exported)
    assert open_task(start, Embedding_prompt="document").served_prefix == wanted[1]


def test_a_choice_among_prompts_is_left_to_the_user(zoo, start):
    edit(start, MODEL_CONFIG, prompts={"code_query": "w1 ", "sql_query": "w2 "})
    with pytest.raises(UserError, match=r"code_query, sql_query\. Set Embedding.query_prompt"):
        Encoded({"Run_task": "embedding", "Model_name": start}, zoo.data("embedding"))


@pytest.mark.parametrize("task", ["embedding", "features"])
def test_a_length_that_was_raised_after_our_export_wins(start, task):
    edit(start, "config.json", tf_trainer={"max_length": 12})
    assert open_task(start, task).encoder.max_length == 20
    assert open_task(start, task, Data_max_length=7).encoder.max_length == 7
    edit(start, TEXT_CONFIG, max_seq_length=1000)
    assert open_task(start, task).encoder.max_length == 66  # the model's own limit


def test_an_adapters_modules_replace_those_of_its_base(zoo, start, tmp_path):
    theirs = build(
        zoo, "max", modules.Dense(16, 4), length=6, prompts=SEARCH, default_prompt_name="clustering"
    )
    theirs.add_adapter(peft.LoraConfig(r=2, task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    theirs.save(str(tmp_path / "adapter"), create_model_card=False)
    texts = ["w7", "w8 w9 w10 w11 w12 w13"]
    settings = {"Run_task": "features", "Model_name": start, "Model_adapter": str(tmp_path / "adapter")}
    np.testing.assert_allclose(
        embed(Job(jobs.config(settings), None), texts), theirs.encode(texts), atol=1e-5
    )


def test_features_with_a_pooling_or_layers_of_their_own_leave_the_later_modules_out(zoo, start):
    theirs = build(zoo).eval()
    states = theirs[0].auto_model(**theirs.tokenizer("w1 w2", return_tensors="pt"), output_hidden_states=True)
    first, *_, last = (each[0].detach().numpy() for each in states.hidden_states)
    for settings, wanted in [
        ({"Features_pooling": "mean"}, last.mean(0)),
        ({"Features_layers": [0]}, first[0]),
    ]:
        job = Job(jobs.config({"Run_task": "features", "Model_name": start} | settings), None)
        np.testing.assert_allclose(embed(job, ["w1 w2"]), [wanted], atol=1e-5)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "the activation own.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "Dense with module_input_name"),
        ("2_Dense/config.json", {"in_features": 7}, "takes 7 features, but gets 16"),
        ("2_Dense/config.json", {"out_features": 10**9}, "out_features=1000000000"),
        ("2_Dense/config.json", {"bias": False}, "its config.json calls for"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "the pooling median"),
        (TEXT_CONFIG, {"query_length": 8}, "the setting query_length"),
        (TEXT_CONFIG, {"max_seq_length": "long"}, "max_seq_length is 'long'"),
        (MODEL_CONFIG, {"model_type": "SparseEncoder"}, "the model type SparseEncoder"),
        (MODEL_CONFIG, {"similarity_fn_name": "maxsim"}, "Set Embedding.similarity"),
        (MODEL_CONFIG, {"default_prompt_name": "lost"}, "no such prompt"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(start, file, changes, message):
    edit(start, file, **changes)
    with pytest.raises(UserError, match=message):
        open_task(start)


def test_other_modules_and_pickled_weights_are_refused(start):
    Path(start, "2_Dense/model.safetensors").rename(Path(start, "2_Dense/pytorch_model.bin"))
    with pytest.raises(UserError, match="Pickled weights"):
        open_task(start)
    listing = Path(start, "modules.json")
    listing.write_text(listing.read_text().replace(".Dense", ".LSTM"))
    with pytest.raises(UserError, match=r"the module LSTM.*set Features\.pooling"):
        open_task(start, "features")
    assert open_task(start, "features", Features_pooling="first").modules.poolings == ["first"]
    listing.write_text("[1]")
    with pytest.raises(UserError, match="not valid"):
        open_task(start)


def test_each_stored_choice_shows_in_the_checkpoints_settings(start):
    seen = [json.dumps(open_task(start).checkpoint_settings())]
    for file, changes in [
        ("1_Pooling/config.json", {"pooling_mode": "mean"}),
        ("1_Pooling/config.json", {"include_prompt": False}),
        (TEXT_CONFIG, {"do_lower_case": True}),
        (MODEL_CONFIG, {"prompts": SEARCH}),
        (MODEL_CONFIG, {"similarity_fn_name": "dot"}),
    ]:
        edit(start, file, **changes)
        seen.append(json.dumps(open_task(start).checkpoint_settings()))
    weights = Path(start, "2_Dense/model.safetensors")
    doubled = {name: 2 * value for name, value in safetensors.numpy.load(weights.read_bytes()).items()}
    safetensors.numpy.save_file(doubled, weights)
    assert len({*seen, json.dumps(open_task(start).checkpoint_settings())}) == 7
