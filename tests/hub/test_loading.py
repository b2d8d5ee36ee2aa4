"""Checkpoints in the forms in which they are found, and those that must be refused."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import safetensors.numpy

import trainer
from tests.support import jobs, reference
from trainer.jobs.job import Job


def loaded(folder, task="classification", **settings):
    job = Job(jobs.config({"Model_name": str(folder), "Run_task": task} | settings), None)
    return jobs.values_of(jobs.loaded_model(job))


def assert_same(first, second):
    assert first.keys() == second.keys()
    for path in first:
        np.testing.assert_array_equal(first[path], second[path], err_msg=path)


def copied(source, folder, rename=str, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(
        {rename(name): each for name, each in weights.items() if rename(name)}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ),
        lambda name: name.removeprefix("bert."),
    ],
)
def test_older_names_load(zoo, tmp_path, rename):
    assert_same(loaded(copied(zoo.model(), tmp_path, rename)), loaded(zoo.model()))


def test_of_two_output_biases_the_one_that_pytorch_uses_is_read(zoo, tmp_path):
    weights = safetensors.numpy.load_file(
        copied(zoo.model("albert", "masked_lm"), tmp_path) / "model.safetensors"
    )
    weights["predictions.decoder.bias"] = weights["predictions.bias"] + 1
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    theirs = reference.load(tmp_path, "masked_lm").predictions.decoder.bias.detach()
    np.testing.assert_array_equal(loaded(tmp_path, "masked_lm")["heads.language.output.bias"], theirs)


def test_shards_load(zoo, tmp_path):
    (copied(zoo.model(), tmp_path) / "model.safetensors").unlink()
    reference.load(zoo.model(), "classification").save_pretrained(tmp_path, max_shard_size="8KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_same(loaded(tmp_path), loaded(zoo.model()))


def test_tf_model_h5_loads(zoo, tmp_path):
    """Names and layouts as transformers 4 wrote them."""
    weights = safetensors.numpy.load_file(copied(zoo.model(head="masked_lm"), tmp_path) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with h5py.File(tmp_path / "tf_model.h5", "w") as file:
        for name, value in weights.items():
            name = re.sub(r"/(\d+)/", r"_._\1/", name.replace(".", "/")).replace("cls/", "mlm___cls/")
            name = name.replace("LayerNorm/weight", "LayerNorm/gamma").replace(
                "LayerNorm/bias", "LayerNorm/beta"
            )
            name = re.sub(r"(position|type)_embeddings/weight", r"\1_embeddings/embeddings", name)
            if name.endswith("/weight") and "embeddings" not in name:
                name, value = name.replace("/weight", "/kernel"), value.T
            file[f"{name.split('/')[0]}/tf_bert_for_masked_lm_1/{name}:0"] = value
    assert_same(loaded(tmp_path, "masked_lm"), loaded(zoo.model(head="masked_lm"), "masked_lm"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"rename": lambda name: "" if "layer.1.output.dense" in name else name},
            "lacks .*layer.1.output.dense.bias",
        ),
        ({"num_hidden_layers": 1}, "no place for: bert.encoder.layer.1"),
        ({"intermediate_size": 20}, r"has shape \[24, 16\]"),
        ({"model_type": "xlnet"}, "'xlnet' model, which is not supported"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"tf_trainer": {"format": 99}}, "newer trainer"),
    ],
)
def test_what_cannot_be_loaded_exactly_is_refused_by_name(zoo, tmp_path, changes, message):
    with pytest.raises(trainer.UserError, match=message):
        loaded(copied(zoo.model(), tmp_path, **changes))


def test_a_checkpoints_pickle_and_code_are_never_run(zoo, tmp_path):
    copied(
        zoo.model(), tmp_path, auto_map={"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}
    )
    (tmp_path / "own.py").write_text("raise SystemExit('the checkpoint ran')")
    assert_same(loaded(tmp_path), loaded(zoo.model()))
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(trainer.UserError, match="Pickled weights"):
        loaded(tmp_path)


def test_a_cut_file_is_refused(zoo, tmp_path):
    weights = copied(zoo.model(), tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(trainer.UserError, match="Cannot read .*model.safetensors"):
        loaded(tmp_path)


def test_robertas_true_length_limit_is_named(zoo):
    with pytest.raises(trainer.UserError, match="Data.max_length is 514, but .* at most 512 tokens"):
        loaded(zoo.model("roberta", max_position_embeddings=514), Data_max_length=514)


def test_a_task_that_the_family_lacks_is_refused(zoo):
    with pytest.raises(trainer.UserError, match="gpt2 model cannot be used for masked_lm"):
        loaded(zoo.model("gpt2", "causal_lm"), "masked_lm")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("llama", "causal_lm"), ("flan-t5", "seq2seq")])
def test_a_config_alone_trains_from_random_weights(zoo, tmp_path, family, task):
    (copied(zoo.model(family, task), tmp_path / "config") / "model.safetensors").unlink()
    settings = zoo.job(task, family, Model_name=str(tmp_path / "config"), Model_random_weights=True)
    output = jobs.run(tmp_path / "run", settings, Training_steps=30, Optimizer_learning_rate=0.02)
    assert (
        output.losses[0] == pytest.approx(np.log(59), abs=1) and output.losses[-1] < 0.85 * output.losses[0]
    )
    assert reference.load(output.model, task).num_parameters() == sum(
        each.size for each in output.weights.values()
    )


@pytest.mark.slow
def test_an_export_is_used_as_it_was_trained_under_the_same_settings(zoo, tmp_path):
    encoder = zoo.model("bert", "masked_lm")
    settings = zoo.job("seq2seq", Model_name=encoder, Model_decoder_name=encoder, Model_random_weights=True)
    settings |= {"Data_eval": zoo.data("seq2seq", 5), "Training_steps": 2}
    trained = jobs.run(tmp_path / "run", settings, Data_prefix="w7 w8 ")
    again = jobs.run(tmp_path / "eval", settings, "eval", Model_name=trained.model)
    assert again.json("eval.json") == pytest.approx(trained.json("eval.json"))
