"""A config's settings are followed or refused, and the published checkpoints' odd weights load."""

import io
import json
import random

import numpy as np
import pytest
import safetensors.numpy
import sentencepiece
import torch
import transformers

from tests.hub.test_hub import hub  # noqa: F401
from tests.hub.test_loading import assert_same, copied, loaded
from tests.support import jobs, reference
from tests.support import zoo as tiny
from tests.support.mock_hub import MODEL
from trainer import UserError
from trainer.hub.families import rotary
from trainer.jobs.job import Job


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mistral", {"model_type": "jamba"}, "'jamba' model.*Supported: .*modernbert.*qwen3"),
        ("gemma3", {"model_type": "gemma3n"}, "'gemma3n' model.*Supported: .*gemma3_text"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block=True"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise=0.1"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping=50"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma", {"hidden_activation": "relu"}, "hidden_activation='relu'"),
        ("qwen3", {"is_causal": False}, "is_causal=False"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic.*Supported.*yarn"),
        ("mistral", {"partial_rotary_factor": 0.5}, "over the whole head"),
        ("modernbert", {"is_causal": True}, "is_causal=True"),
        ("mpnet", {"relative_attention_num_buckets": 16}, "relative_attention_num_buckets=16"),
        ("deberta-v2", {"conv_groups": 2}, "conv_groups=2"),
        ("deberta-v3", {"embedding_size": 8}, "embedding_size=8"),
    ],
)
def test_a_refusal_comes_before_the_weights_are_fetched(zoo, hub, tmp_path, family, changes, message):  # noqa: F811
    hub.push(copied(zoo.model(family, tiny.language_task(family)), tmp_path / "model", **changes))
    with pytest.raises(UserError, match=message):
        loaded(MODEL, "features")
    assert not [path for path in hub.paths if "safetensors" in path]


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"attention_factor": 0.7, "beta_fast": 16, "beta_slow": 2},
        {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False},
    ],
)
def test_yarn_as_qwen_documents_it(own):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768} | own
    config = transformers.Qwen2Config(rope_theta=1e6, rope_scaling=scaling)
    frequencies, gain = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    (layer_type,) = rotary.layer_types(config, 128, [rotary.FULL])
    np.testing.assert_allclose(layer_type.rotary.frequencies, frequencies, rtol=1e-5)
    assert layer_type.rotary.gain == pytest.approx(gain)
    assert rotary.longest(config) == 131072


@pytest.mark.parametrize(
    ("family", "spare"),
    [
        ("deberta-v3", ["deberta.embeddings.position_embeddings.weight", "mask_predictions.dense.weight"]),
        ("deberta-v3", ["deberta.embeddings.word_embeddings._weight", "lm_predictions.lm_head.bias"]),
        ("electra", ["discriminator_predictions.dense.weight"]),
    ],
)
def test_what_pretraining_left_is_passed_over(zoo, tmp_path, family, spare):
    file = copied(zoo.model(family), tmp_path) / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | dict.fromkeys(spare, np.ones(2)), file)
    assert_same(loaded(tmp_path), loaded(zoo.model(family)))


@pytest.mark.parametrize(
    ("family", "stored", "task"),
    [
        ("qwen3", "causal_lm", "question_answering"),
        ("qwen3", "question_answering", "classification"),
        ("modernbert", "masked_lm", "classification"),
        ("modernbert", "classification", "question_answering"),
        ("modernbert", "question_answering", "tagging"),
        ("mt5", "seq2seq", "tagging"),
        ("mt5", "classification", "question_answering"),
    ],
)
def test_another_tasks_checkpoint_gives_its_body_and_no_output_layer(zoo, family, stored, task):
    folder = zoo.model(family, stored)
    session = jobs.session(zoo.job(task, family, Model_name=folder))
    assert all(path.startswith("heads.") for path in session.weights.new)
    assert any(path.endswith("output.weight") for path in session.weights.new)
    words = reference.load(folder, stored).get_input_embeddings().weight.detach()
    np.testing.assert_array_equal(session.state()["weights/body.words.weight"], words)
    with pytest.raises(UserError, match="no trained"):
        loaded(folder, task)


@pytest.mark.parametrize(("family", "file"), [("deberta-v3", "spm.model"), ("mt5", "spiece.model")])
def test_a_tokenizer_that_is_published_as_a_sentencepiece_model_alone(zoo, tmp_path, family, file):
    task = tiny.language_task(family)
    copied(zoo.model(family, task), tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"extra_ids": 0} if family == "mt5" else {}))
    rng = random.Random(0)
    texts = [" ".join(tiny.sentence(rng)) for _ in range(200)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=40, minloglevel=2
    )
    (tmp_path / file).write_bytes(model.getvalue())
    encoder = Job(jobs.config({"Model_name": str(tmp_path), "Run_task": task}), None).task.encoder
    wanted = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(texts[:20])
    assert encoder.ids(texts[:20]) == wanted


def test_a_qwen_taggers_export_splits_words_as_training_did(zoo, tmp_path):
    session = jobs.session(zoo.job("tagging", "qwen2", Data_max_length=64))
    session.job.source.tokenizer.save_pretrained(tmp_path)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(tmp_path)
    example = next(session.train.examples.take(np.array([0])).one_by_one())
    words = zoo.records("tagging")[0]["tokens"]
    assert example["tokens/ids"].tolist() == tokenizer(words, is_split_into_words=True)["input_ids"]


def test_a_template_that_gives_the_last_reply_alone_an_empty_thought(zoo, tmp_path):
    copied(zoo.model("qwen3", "causal_lm"), tmp_path)
    thought = "{% if loop.last and m.role == 'assistant' %}? . {% endif %}"
    (tmp_path / "chat_template.jinja").write_text(
        tiny.CHAT_TEMPLATE.replace("{{ m.content", thought + "{{ m.content")
    )
    messages = [{"role": ("user", "assistant")[place % 2], "content": f"w{place}"} for place in range(4)]
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages}])
    session = jobs.session(zoo.job("causal_lm", Model_name=str(tmp_path), Data_train=data))
    example = next(session.train.examples.take(np.array([0])).one_by_one())
    learnt = torch.tensor(example["tokens/ids"])[example["tokens/learnt"] > 0]
    assert [tiny.VOCABULARY[each] for each in learnt] == ["w1", "[SEP]", "?", ".", "w3", "[SEP]"]
