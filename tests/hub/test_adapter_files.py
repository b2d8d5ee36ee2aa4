"""What PEFT stores beside plain LoRA, and what ties an adapter to its base. Few of these run a model."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.numpy
import torch
import transformers

from tests.hub.test_adapters import TASK_TYPES, by_peft, logits_of
from tests.hub.test_hub import hub  # noqa: F401
from tests.hub.test_loading import assert_same, copied
from tests.support import jobs, reference
from tests.support import zoo as tiny
from tests.support.mock_hub import MODEL
from trainer import UserError
from trainer.hub.adapters.reading import commit_of_adapter, open_adapter
from trainer.hub.adapters.writing import write_adapter
from trainer.hub.export import Export, write_model
from trainer.jobs.job import Job

WEIGHTS = "adapter_model.safetensors"
BOTH = ["embed_tokens", "lm_head"]
RESIZED = 64
IDS = torch.tensor([[0, 7, 9, 58, 3, 2]])


def starting_weights(base, task="causal_lm", adapter=None, purpose=None, **more):
    settings = {"Model_name": str(base), "Run_task": task, "Model_adapter": adapter and str(adapter)}
    job = Job(jobs.config(settings | more), purpose)
    job.token_rows = job.source.token_rows
    return job.starting_weights(job.build("float32"))


def values(weights):
    return {path: weights.value(parameter) for path, parameter in weights.model.parameters.items()}


def write_moved(weights, folder):
    """Writes adapter/ and model/ as after training, in which every trained weight has moved."""
    rng = np.random.default_rng(0)
    exact = {
        each.path: weights.value(each) + rng.normal(0, 0.1, each.shape).astype(np.float32)
        for each in weights.model.trained
    }
    for name in ("adapter", "model"):
        (folder / name).mkdir(parents=True)
    export = Export(weights, lambda each: exact[each.path] if each.trains else weights.value(each))
    write_adapter(folder / "adapter", export, {}, None)
    write_model(folder / "model", export, {}, {})
    return folder / "adapter"


def resized(base, task, size):
    model = tiny.CLASSES[task].from_pretrained(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return model


def assert_same_logits(first, second, task="causal_lm"):
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if task == "seq2seq" else {})
    torch.testing.assert_close(*(each.eval()(**inputs).logits for each in (first, second)), atol=1e-4, rtol=0)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    stored = safetensors.numpy.load_file(path)
    edited = {name: edit(name, tensor) for name, tensor in stored.items()}
    safetensors.numpy.save_file({name: each for name, each in edited.items() if each is not None}, path)


# The family llama ties its tables, and llama3 does not.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", None, {"rank_pattern": {r"1\..*v_proj": 4}, "alpha_pattern": {"q_proj": 9}}),
        ("llama", None, {"rank_pattern": {"v_proj": 3}, "use_rslora": True}),
        ("llama", None, {"modules_to_save": BOTH}),
        ("llama", None, {"modules_to_save": ["embed_tokens"]}),
        ("llama", None, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
        ("llama", None, {"trainable_token_indices": [9, 2]}),
        ("llama", None, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", RESIZED, {}),
        ("llama", RESIZED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", RESIZED, {"trainable_token_indices": [60, 7]}),
        ("llama3", None, {"trainable_token_indices": {"embed_tokens": [7], "lm_head": [2, 9]}}),
        ("llama3", RESIZED, {"modules_to_save": BOTH}),
        ("llama3", RESIZED, {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("t5", RESIZED, {}),
    ],
    ids=str,
)
def test_pefts_adapter_is_scored_trained_further_and_written_back(zoo, tmp_path, family, size, options):
    task = tiny.language_task(family)
    base = zoo.model(family, task)
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=TASK_TYPES[task], r=2, lora_alpha=5, **options)
    theirs = peft.get_peft_model(resized(base, task, size), config)
    with torch.no_grad():
        for weight in theirs.parameters():
            weight.add_(torch.randn_like(weight) * 0.2 * weight.requires_grad)
    theirs.save_pretrained(tmp_path / "theirs")

    (tmp_path / "scored").mkdir()
    scored = starting_weights(base, task, tmp_path / "theirs")
    write_model(tmp_path / "scored", Export(scored, scored.value), {}, {})
    assert_same_logits(reference.load(tmp_path / "scored", task), theirs, task)

    weights = starting_weights(base, task, tmp_path / "theirs", "train", Data_train=zoo.data(task))
    if "lm_head" not in options.get("target_modules", []):  # An adapter on a head is merged into it.
        assert sum(each.size for each in weights.model.trained) == theirs.get_nb_trainable_parameters()[0]
    written = write_moved(weights, tmp_path)
    again = peft.PeftModel.from_pretrained(resized(base, task, size), written)
    assert_same_logits(again, reference.load(tmp_path / "model", task), task)
    merged = values(starting_weights(tmp_path / "model", task))
    for path, weight in values(starting_weights(base, task, written)).items():
        np.testing.assert_allclose(weight, merged[path], atol=1e-6, err_msg=path)
    is_tied = json.loads((tmp_path / "model/config.json").read_text())["tie_word_embeddings"]
    assert is_tied == ("heads.language.output.weight" not in merged)


@pytest.mark.slow
def test_ranks_by_layer_and_token_rows_train_as_in_peft(zoo, tmp_path):
    """The two layers have equal shapes and other scales, so they must not share a traced block."""
    base = zoo.model("llama", "causal_lm")
    options = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.self_attn\.q_proj": 20}}
    theirs = by_peft(tmp_path / "theirs", base, "causal_lm", trainable_token_indices=[9, 2], **options).eval()
    settings = zoo.job("causal_lm", "llama", Model_adapter=str(tmp_path / "theirs"), **reference.THREE_STEPS)
    ours = jobs.run(tmp_path / "run", settings)
    loader = jobs.session(settings).loader
    steps = iter((1, 2, 3))

    def loss_of(_):
        return reference.step_loss(theirs, "causal_lm", loader.examples(next(steps)))[1]

    np.testing.assert_allclose(ours.losses, reference.three_steps(theirs, loss_of, 21), atol=2e-5)
    again = peft.PeftModel.from_pretrained(reference.load(base, "causal_lm"), ours.path("adapter"))
    logits = (logits_of(each, "causal_lm", loader.examples(1)) for each in (again, theirs))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_saved_tables_stay_frozen_on_request_and_are_still_written(zoo, tmp_path):
    base = zoo.model("llama3", "causal_lm")
    by_peft(tmp_path / "theirs", base, "causal_lm", modules_to_save=BOTH)
    settings = {"Data_train": zoo.data("causal_lm"), "Model_unfreeze_embeddings": False}
    weights = starting_weights(base, "causal_lm", tmp_path / "theirs", "train", **settings)
    assert all(".lora_" in each.path for each in weights.model.trained)
    again = peft.PeftModel.from_pretrained(reference.load(base, "causal_lm"), write_moved(weights, tmp_path))
    assert_same_logits(again, reference.load(tmp_path / "model", "causal_lm"))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), [("distilbert", "masked_lm"), ("bert2bert", "seq2seq")])
def test_a_table_that_was_saved_with_its_head_stays_frozen(zoo, tmp_path, family, task):
    base = zoo.model(family, task)
    data = {"purpose": "train", "Data_train": zoo.data(task)}
    first = starting_weights(base, task, Model_lora_rank=2, **data)
    adapter = write_moved(first, tmp_path)
    second = starting_weights(base, task, adapter, **data)
    assert [each.path for each in second.model.trained] == [each.path for each in first.model.trained]
    again = peft.PeftModel.from_pretrained(reference.load(base, task), adapter)
    assert_same_logits(again, reference.load(tmp_path / "model", task), task)


@pytest.fixture(scope="module")
def classifier_adapter(zoo, tmp_path_factory):
    """PEFT's, for a base that has a head of its own of the same shape."""
    folder = tmp_path_factory.mktemp("adapter")
    by_peft(folder, zoo.model(), "classification")
    return folder


def test_unsloths_notes_change_nothing(zoo, classifier_adapter, tmp_path):
    shutil.copytree(classifier_adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", unsloth_training_method="lora", unsloth_load_in_4bit=True)
    folders = (tmp_path, classifier_adapter)
    assert_same(*(values(starting_weights(zoo.model(), "classification", each)) for each in folders))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda name, tensor: None if "classifier" in name else tensor, "lacks classifier.weight"),
        (lambda name, tensor: None if "layer.1." in name else tensor, "lacks bert.encoder.layer.1"),
        (lambda name, tensor: tensor * np.nan if "lora_B" in name else tensor, "lora_B.* not finite"),
        (lambda name, tensor: tensor * np.inf if "bias" in name else tensor, "classifier.bias.* not finite"),
        (lambda name, tensor: tensor * 1e30 if "lora" in name else tensor, "overflow"),
        (lambda name, tensor: tensor[0] if "classifier.weight" in name else tensor, "head has shape"),
    ],
)
def test_a_damaged_adapter_is_refused(zoo, classifier_adapter, tmp_path, edit, message):
    shutil.copytree(classifier_adapter, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path / WEIGHTS, edit)
    with pytest.raises(UserError, match=message), np.errstate(all="ignore"):
        values(starting_weights(zoo.model(), "classification", tmp_path))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_alpha": None}, "lora_alpha=None"),
        ({"lora_alpha": "16"}, "lora_alpha='16'"),
        ({"r": 0}, "r=0"),
        ({"rank_pattern": ["query"]}, "rank_pattern="),
        ({"rank_pattern": {"(": 2}}, "cannot be matched"),
        ({"target_modules": "((a{999}){999}){999}"}, "too costly"),
        ({"target_modules": ["query"]}, "its target_modules leave out"),
        ({"modules_to_save": ["word_embeddings"]}, "lacks bert.embeddings.word_embeddings.weight"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices lists"),
    ],
    ids=str,
)
def test_settings_that_are_malformed_or_belie_the_file_are_refused(
    zoo, classifier_adapter, tmp_path, changes, message
):
    shutil.copytree(classifier_adapter, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(UserError, match=message):
        starting_weights(zoo.model(), "classification", tmp_path)


@pytest.mark.parametrize("task", ["classification", "embedding"])
def test_our_adapter_follows_its_bases_values_and_not_its_files(zoo, tmp_path, task):
    base = zoo.model("bert", "classification")
    training = {"purpose": "train", "Data_train": zoo.data(task)}
    adapter = write_moved(starting_weights(base, task, Model_lora_rank=2, **training), tmp_path)
    naming = [file.name for file in adapter.iterdir() if str(zoo.folder).encode() in file.read_bytes()]
    assert naming == ["adapter_config.json"]

    resaved = copied(base, tmp_path / "resaved")
    (resaved / "model.safetensors").unlink()
    transformers.AutoModel.from_pretrained(base).double().save_pretrained(resaved, max_shard_size="8KB")
    assert_same(*(values(starting_weights(each, task, adapter)) for each in (base, resaved)))

    changed = copied(base, tmp_path / "changed")
    edit_tensors(changed / "model.safetensors", lambda name, each: each + 1e-3 * ("1.output.dense.b" in name))
    for purpose in ({}, training):
        with pytest.raises(UserError, match="not the base model.*layer.1.output.dense.bias has other values"):
            starting_weights(changed, task, adapter, **purpose)

    edit_json(resaved / "config.json", hidden_dropout_prob=0.3)
    starting_weights(resaved, task, adapter)
    edit_json(resaved / "config.json", hidden_act="relu")
    with pytest.raises(UserError, match="not the base model.*config.json describes another model"):
        starting_weights(resaved, task, adapter)

    edit_tensors(adapter / WEIGHTS, lambda name, each: None if "layer.0." in name else each)
    with pytest.raises(UserError, match="lacks .*layer.0.*which it was written with"):
        open_adapter(str(adapter))


def test_our_adapter_names_its_bases_commit(zoo, hub, tmp_path):  # noqa: F811
    base = zoo.model("llama", "causal_lm")
    commit = hub.push(base)
    weights = starting_weights(MODEL, purpose="train", Model_lora_rank=2, Data_train=zoo.data("causal_lm"))
    adapter = write_moved(weights, tmp_path)
    assert peft.PeftConfig.from_pretrained(adapter).revision == commit

    changed = copied(base, tmp_path / "changed")
    edit_tensors(changed / "model.safetensors", lambda _, each: 2 * each)
    hub.push(changed)
    assert_same(*(values(starting_weights(each, adapter=adapter)) for each in (MODEL, base)))
    with pytest.raises(UserError, match=f'Set Model.revision="{commit}"'):
        starting_weights(MODEL, adapter=adapter, Model_revision="main")


def test_an_adapter_on_the_hub_opens_at_a_commit(hub, classifier_adapter, tmp_path):  # noqa: F811
    commit = hub.push(classifier_adapter)
    assert commit_of_adapter(MODEL, None) == commit
    assert commit_of_adapter(str(classifier_adapter), None) is None
    newer = shutil.copytree(classifier_adapter, tmp_path / "newer")
    edit_json(newer / "adapter_config.json", lora_alpha=7)
    hub.push(newer)
    assert [open_adapter(MODEL, each).settings["lora_alpha"] for each in (commit, None)] == [5, 7]
