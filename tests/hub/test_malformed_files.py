"""A damaged or oversized file of a model is refused, before anything of the size that it claims is made."""

import json
import os
import tomllib
from importlib.metadata import version

import h5py
import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.hub.test_adapter_files import edit_json, edit_tensors, starting_weights, values
from tests.hub.test_loading import copied
from tests.support import jobs
from trainer import UserError


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"num_hidden_layers": 10**8, "layer_types": None}, "num_hidden_layers=100000000"),
        ("llama", {"intermediate_size": -5}, "intermediate_size=-5"),
        ("llama", {"hidden_size": "16"}, "hidden_size='16'"),
        ("llama", {"head_dim": 2**31}, "head_dim="),
        ("llama", {"head_dim": 3}, "need an even one"),
        ("llama", {"num_key_value_heads": 3}, "3 key-value heads"),
        ("llama", {"num_labels": 10**9}, "num_labels="),
        ("llama", {"vocab_size": 8 * 10**6}, r"has shape \[59, 16\]"),
        ("llama", {"rms_norm_eps": float("nan")}, "epsilon the value nan"),
        ("llama", {"attention_dropout": 1.5}, "attention_dropout"),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": "x"}}, "not valid"),
        ("llama", {"model_type": []}, "model_type="),
        ("llama", {"tf_trainer": []}, "tf_trainer="),
        ("llama", {"tf_trainer": {"max_length": "long"}}, "max_length='long'"),
        ("t5", {"relative_attention_max_distance": 10**10}, "relative_attention_max_distance="),
        ("deberta-v3", {"max_relative_positions": 10**9}, "relative positions"),
        ("bert2bert", {"encoder": {"model_type": "bert", "num_hidden_layers": 10**8}}, 'under "encoder"'),
    ],
    ids=str,
)
def test_a_config_that_no_model_has_is_refused(zoo, tmp_path, family, changes, message):
    task = {"t5": "seq2seq", "bert2bert": "seq2seq", "deberta-v3": "masked_lm"}.get(family, "causal_lm")
    with pytest.raises(UserError, match=message):
        starting_weights(copied(zoo.model(family, task), tmp_path, **changes), task)


def write(text):
    return lambda path: path.write_text(text)


def lengthen(path):
    """The file is sparse, and takes no room."""
    os.truncate(path, 2**33)


def make_pipe(path):
    path.unlink()
    os.mkfifo(path)


def give_a_token_a_huge_id(path):
    content = json.loads(path.read_text())
    content["model"]["vocab"]["w1"] = 4 * 10**9
    path.write_text(json.dumps(content))


def lose_a_special_token(path):
    template = [{"SpecialToken": {"id": "lost", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": {}}
    edit_json(path, post_processor=processor)


def replace_weights(write_other):
    def damage(path):
        path.with_name("model.safetensors").unlink()
        write_other(path)

    return damage


def declare_a_huge_array(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("model/embed_tokens/weight", (2**20, 2**16), "float32", chunks=True)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("config.json", write("[]"), "does not hold a JSON object"),
        ("config.json", write("[" * 100_000), "Cannot read"),
        ("config.json", write('{"a":' * 200 + "1" + "}" * 200), "nested"),
        ("config.json", write("[" + "[]," * 10**6 + "[]]"), "more than 2,000,000 values"),
        ("config.json", lengthen, "larger than"),
        ("generation_config.json", write("7"), "does not hold a JSON object"),
        ("generation_config.json", make_pipe, "no such file"),
        ("generation_config.json", write('{"no_repeat_ngram_size": 1000000000}'), "no_repeat_ngram_size="),
        ("generation_config.json", write('{"repetition_penalty": 0}'), "repetition_penalty=0"),
        ("generation_config.json", write('{"forced_eos_token_id": 5000}'), "forced_eos_token_id=5000"),
        ("tokenizer.json", write("[]"), "Cannot load the tokenizer"),
        ("tokenizer.json", lose_a_special_token, "Cannot load the tokenizer"),
        ("tokenizer.json", lengthen, "larger than"),
        ("tokenizer.json", give_a_token_a_huge_id, "token id 4,000,000,000"),
        ("tokenizer_config.json", lambda path: edit_json(path, chat_template=5), "chat_template=5"),
        ("chat_template.jinja", lengthen, "larger than"),
        ("model.safetensors", lambda path: path.write_bytes((2**26).to_bytes(8, "little")), "header claims"),
        ("model.safetensors", lambda path: edit_tensors(path, lambda _, each: each * np.nan), "not finite"),
        ("model.safetensors", lambda path: edit_tensors(path, lambda _, each: each.astype("i1")), "type I8"),
        ("model.safetensors.index.json", replace_weights(write("{}")), "no weight_map"),
        ("model.safetensors.index.json", replace_weights(write('{"weight_map": {"a": 1}}')), "no weight_map"),
        ("tf_model.h5", replace_weights(declare_a_huge_array), "does not hold the values"),
    ],
)
def test_a_damaged_file_is_refused(zoo, tmp_path, name, damage, message):
    damage(copied(zoo.model("llama", "causal_lm"), tmp_path) / name)
    with pytest.raises(UserError, match=message):
        values(starting_weights(tmp_path))


def test_transformers_is_required_from_a_release_whose_windows_were_compared_with_ours():
    """5.0 gives Gemma 3's two-way window another width."""
    dependencies = tomllib.loads((jobs.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (wanted,) = (each.specifier for each in map(Requirement, dependencies) if each.name == "transformers")
    assert version("transformers") in wanted
    assert "5.0" not in wanted
