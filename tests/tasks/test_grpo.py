"""GRPO against TRL, in every layout, and with rewards that go wrong."""

import copy
import functools
import json
import math
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl

import trainer
from tests.parallel.test_sharded_workers import two_workers
from tests.support import jobs, layouts, reference
from tests.support.forks import fork_server
from tests.support.traps import Trap
from tests.support.zoo import sentence, write_jsonl
from trainer.errors import UserError
from trainer.hub.pretrained import NOTES_KEY
from trainer.jobs.job import Job
from trainer.tasks.grpo.loss import group_advantages

GROUP = 3


def said(role, content):
    return {"role": role, "content": content}


def generated_records(seed, is_chat, count=12):
    rng = random.Random(seed)

    def text():
        return " ".join(sentence(rng, 1, 4))

    def conversation():
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(0, 1) + ["user"]
        return [said(role, text()) for role in roles]

    return [
        {"prompt": conversation() if is_chat else text(), "answer": [text()], "level": number}
        | {"tags": [text()], "context": text(), "system": text(), "messages": conversation()}
        for number in range(count)
    ]


def job(zoo, folder, is_chat=False, **settings):
    file = write_jsonl(folder / "prompts.jsonl", generated_records(0, is_chat))
    own = {"Run_task": "grpo", "Data_train": file, "Data_max_length": None, "Training_batch_size": 4}
    own |= {"GRPO_generations": GROUP, "GRPO_rewards": ["pattern", "length"], "GRPO_pattern": r"w\d*[0-3]\b"}
    return zoo.job("causal_lm", "llama", shallow=True, **own | settings)


def run(folder, settings, rewards, mode="train", **more):
    trainer.run(jobs.config(settings, Run_output_dir=str(folder), **more), mode, rewards=rewards)
    return jobs.Output(folder)


def token_sum(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def sometimes(completion_ids, level, **_):
    return [
        None if (ids[0] + each) % 3 == 0 else len(ids)
        for ids, each in zip(completion_ids, level, strict=True)
    ]


def recording(calls):
    def recorded(**arguments):
        calls.append(copy.deepcopy(arguments))
        return token_sum(**arguments)

    return recorded


def trls_trainer(model, settings, records, rewards, folder):
    options = trl.GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        report_to=[],
        gradient_checkpointing=False,
        per_device_train_batch_size=4 * GROUP,
        num_generations=GROUP,
        reward_weights=settings["GRPO_reward_weights"],
        beta=settings["GRPO_beta"],
        temperature=settings["Generation_temperature"],
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["Model_name"], padding_side="left")
    theirs = trl.GRPOTrainer(
        model, rewards, options, datasets.Dataset.from_list(records), processing_class=tokenizer
    )
    theirs.current_gradient_accumulation_steps = 1
    return theirs


@pytest.mark.parametrize(
    ("is_chat", "beta", "temperature", "lora"),
    [
        (False, 0.0, 1.0, False),
        pytest.param(True, 0.3, 0.7, False, marks=pytest.mark.slow),
        pytest.param(False, 0.3, 1.0, True, marks=pytest.mark.slow),
    ],
)
def test_three_steps_equal_trls_on_the_same_completions(zoo, tmp_path, is_chat, beta, temperature, lora):
    settings = job(zoo, tmp_path, is_chat, GRPO_beta=beta, Generation_temperature=temperature)
    settings |= reference.THREE_STEPS | {"GRPO_reward_weights": [1.0, 0.5], "Generation_max_new_tokens": 9}
    model = reference.load(settings["Model_name"], "causal_lm")
    if lora:
        settings |= {"Model_lora_rank": 2, "Model_lora_alpha": 32}
        start = run(
            tmp_path / "start",
            settings,
            [token_sum],
            GRPO_reward_weights=None,
            Optimizer_learning_rate=0,
            Training_steps=1,
        )
        model = peft.PeftModel.from_pretrained(model, start.path("adapter"), is_trainable=True)
    our_calls, their_calls = [], []
    ours = run(tmp_path / "run", settings, [recording(our_calls), sometimes])

    records = generated_records(0, is_chat)
    theirs = trls_trainer(model, settings, records, [recording(their_calls), sometimes], tmp_path / "trl")
    steps = iter(our_calls)

    def loss_of(_):
        call = next(steps)
        theirs._generate_single_turn = lambda *_: (call["completion_ids"], None, None)
        batch = theirs._generate_and_score_completions([records[level] for level in call["level"]])
        return theirs.compute_loss(model.train(), batch)

    losses = reference.three_steps(model.train(), loss_of, len(records))
    reference.assert_same_training(ours, model.merge_and_unload() if lora else model, losses)
    for found, wanted in zip(our_calls, their_calls, strict=True):
        for name in ("prompts", "completions", "answer", "tags"):
            assert found[name] == wanted[name]
    names = {"reward": "reward", "reward_std": "reward_std", "rewards/sometimes": "rewards/sometimes/mean"}
    names |= {"completion_length": "completions/mean_length"}
    for name, theirs_name in (names | ({"kl": "kl"} if beta else {})).items():
        np.testing.assert_allclose(
            ours.column(name), theirs._metrics["train"][theirs_name], atol=2e-5, err_msg=name
        )
    # TRL takes a completion that was cut after a pad token for one that ended.
    end_id = theirs.processing_class.eos_token_id
    cut = [np.mean([ids[-1] != end_id for ids in call["completion_ids"]]) for call in our_calls]
    assert ours.column("truncated_share") == pytest.approx(cut)
    assert not beta or ours.column("kl")[-1] > 1e-4


@pytest.mark.parametrize("is_chat", [False, True])
def test_generated_prompts_get_trls_tokens(zoo, tmp_path, is_chat):
    records = generated_records(1, is_chat, 40)
    settings = job(zoo, tmp_path, Data_train=write_jsonl(tmp_path / "rows.jsonl", records))
    ours = Job(jobs.config(settings), "train").datasets.dataset("train").examples.take(np.arange(40))
    settings |= {"GRPO_reward_weights": None, "GRPO_beta": 0.0, "Generation_temperature": 1.0}
    model = reference.load(settings["Model_name"], "causal_lm")
    theirs = trls_trainer(model, settings, records, [token_sum], tmp_path)
    wanted, *_ = theirs._tokenize_prompts([record["prompt"] for record in records])
    assert [example["tokens/ids"].tolist() for example in ours.one_by_one()] == wanted


def prompt_ids(settings, mode="train", **more):
    examples = Job(jobs.config(settings, **more), mode).datasets.dataset(mode).examples
    return [example["tokens/ids"].tolist() for example in examples.take(np.arange(12)).one_by_one()]


def test_the_answers_never_enter_a_prompt(zoo, tmp_path):
    asked = [record["prompt"] for record in generated_records(0, False)]
    file = write_jsonl(tmp_path / "rows.jsonl", [{"question": each, "context": "w1 w2"} for each in asked])
    settings = job(zoo, tmp_path)
    assert prompt_ids(settings, Data_train=file, GRPO_answer_column="context") == prompt_ids(settings)


def test_a_model_that_was_tuned_on_chats_is_trained_and_evaluated_on_chats(zoo, tmp_path):
    settings = job(zoo, tmp_path)
    tuned = shutil.copytree(settings["Model_name"], tmp_path / "tuned")
    config = json.loads((tuned / "config.json").read_text())
    notes = {"format": 1, "task": "causal_lm", "as_chat": True, "chats": True, "plain_prompts": True}
    (tuned / "config.json").write_text(json.dumps(config | {NOTES_KEY: notes}))
    wanted = prompt_ids(settings, Data_as_chat=True)
    assert wanted != prompt_ids(settings)
    assert prompt_ids(settings, Model_name=str(tuned)) == wanted
    assert prompt_ids(settings, "eval", Model_name=str(tuned), Data_eval=settings["Data_train"]) == wanted


def test_a_reward_of_none_is_left_out_of_its_group():
    rewards = np.array([1, math.nan, 3, 2, 2, 2, math.nan, math.nan, 5, *[math.nan] * 3])
    spread = math.sqrt(2) + 1e-4
    np.testing.assert_allclose(group_advantages(rewards, 3), [-1 / spread, 0, 1 / spread] + [0] * 9)


@pytest.fixture(scope="module")
def plain(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    settings = job(zoo, folder, Model_dropout=0.2, Model_lora_rank=2, GRPO_beta=0.1, Data_eval_share=0.3)
    settings |= {"Training_eval_every": 100}
    return settings, jobs.run(folder / "run", settings, Data_pack=False)


def assert_same_rollouts(ours, wanted):
    for name in ("reward", "reward_std", "completion_length"):
        assert ours.column(name) == wanted.column(name)
    layouts.assert_same_figures(ours, wanted)
    jobs.assert_same_run(ours, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"Hardware_cpu_replicas": 3, "Training_micro_batch_size": 1, "Hardware_sharding": "full"},
        {"Hardware_xla": True, "Hardware_static_shapes": True, "Model_recompute": True},
    ],
    ids=str,
)
def test_every_layout_gives_the_same_rollouts_and_losses(plain, tmp_path, layout):
    settings, wanted = plain
    assert_same_rollouts(jobs.run(tmp_path, settings, **layout), wanted)


@pytest.mark.slow
def test_a_run_that_is_stopped_resumes_on_two_workers_to_the_same_rollouts(plain, tmp_path):
    settings, wanted = plain
    with fork_server() as forks:
        forks.start(tmp_path, settings, Trap("step", 2, "SIGTERM"), {}).assert_ends(75)
        for worker in two_workers(forks, tmp_path, settings):
            worker.assert_ends(0)
    assert 0 < jobs.Output(tmp_path).json("status.json")["resumed_from"] < 5
    assert_same_rollouts(jobs.Output(tmp_path), wanted)


@pytest.mark.slow
def test_the_export_scores_what_training_did_and_the_report_shows_completions(plain, tmp_path):
    settings, trained = plain
    assert "<h2>Completions</h2>" in Path(trained.path("report.html")).read_text()
    assert "loss" not in trained.json("eval.json")
    scored = jobs.run(tmp_path, settings, "eval", Model_name=trained.model, Data_eval=settings["Data_train"])
    assert scored.json("eval.json")["examples"] == 12
    assert trainer.load(trained.folder).predict(["w1"])[0]["text"]
    with pytest.raises(UserError, match="Generation.temperature was None and is now 0.5"):
        jobs.run(trained.folder, settings, Generation_temperature=0.5)


@pytest.mark.slow
def test_a_reward_that_raises_is_named_with_its_row_and_the_run_resumes(zoo, tmp_path):
    def fragile(level, trainer_state, is_broken, **arguments):
        if is_broken and trainer_state.global_step == 2 and level[-1] == max(level):
            raise KeyError("<b>gone</b>")
        return token_sum(**arguments)

    settings = job(zoo, tmp_path, Training_steps=4, Training_batch_size=1, Training_log_every=4)
    with pytest.raises(UserError, match=r"The reward fragile raised KeyError for row \d+ of .*prompts.jsonl"):
        run(tmp_path / "run", settings, [functools.partial(fragile, is_broken=True)])
    assert jobs.Output(tmp_path / "run").checkpoints().steps() == [2]
    resumed = run(tmp_path / "run", settings, [functools.partial(fragile, is_broken=False)])
    unbroken = run(tmp_path / "unbroken", settings, [token_sum])
    assert resumed.column("reward") == unbroken.column("reward")
    jobs.assert_same_run(resumed, unbroken)


@pytest.mark.slow
def test_a_reward_model_rewards_as_it_predicts_beside_an_adapter_on_a_4_bit_reference(zoo, plain, tmp_path):
    scorer = zoo.model("gpt2", "classification", shallow=True, id2label={0: "LABEL_0"})
    settings = job(zoo, tmp_path, True, Model_adapter=plain[1].path("adapter"), Model_quantization="nf4")
    texts = write_jsonl(tmp_path / "texts.jsonl", generated_records(1, False))
    settings |= {"Data_mixture": {settings.pop("Data_train"): 1, texts: 1}, "Data_as_chat": True}
    calls = []
    ours = run(tmp_path / "run", settings, [scorer, recording(calls)], GRPO_beta=0.1, Training_steps=2)
    assert ours.column("kl")[0] == pytest.approx(0, abs=1e-9)

    model = reference.load(scorer, "classification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(scorer)
    chats = [
        [said("user", prompt), said("assistant", reply)] if isinstance(prompt, str) else prompt + reply
        for prompt, reply in zip(calls[0]["prompts"], calls[0]["completions"], strict=True)
    ]
    assert {type(prompt) for prompt in calls[0]["prompts"]} == {str, list}
    with torch.no_grad():
        scores = [
            model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
        ]
    (name,) = [name for name in ours.lines()[0] if name.startswith("rewards/gpt2")]
    assert ours.column(name)[0] == pytest.approx(np.mean(scores), abs=1e-5)


def test_the_plan_counts_the_completions_and_a_reward_model(zoo, tmp_path):
    scorer = zoo.model("gpt2", "classification", shallow=True, id2label={0: "LABEL_0"})
    config = jobs.config(job(zoo, tmp_path, Hardware_memory_gb=1, Generation_max_new_tokens=40))
    plain, scored = (trainer.run(config, "plan", rewards=[reward]) for reward in ("length", scorer))
    assert plain["row_lengths"]["tokens"] > 40
    assert scored["peak_bytes"] - plain["peak_bytes"] == scored["bytes"]["reward_models"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"GRPO_rewards": None}, "GRPO.rewards is not set"),
        ({"GRPO_rewards": ["exact_mach"]}, "Did you mean exact_match"),
        ({"GRPO_rewards": ["exact_match"], "GRPO_answer_column": "gold"}, 'line 1 has no column "gold"'),
        ({"GRPO_reward_weights": [1.0]}, "has 1 entries, for 2 rewards"),
        ({"GRPO_pattern": "("}, "no regular expression"),
        ({"GRPO_generations": 1}, "from 2"),
        ({"Generation_temperature": 0.0}, "must sample"),
        ({"Training_steps_per_call": 2, "Hardware_static_shapes": True}, "Unset Training.steps_per_call"),
    ],
)
def test_bad_settings_are_refused_before_training(zoo, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        jobs.session(job(zoo, tmp_path, **settings))
