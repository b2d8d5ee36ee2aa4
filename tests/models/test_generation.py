"""Generation gives transformers' tokens, whatever else is in the batch."""

import json
import random
import shutil

import numpy as np
import pytest
import tensorflow as tf
import torch

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.jobs.job import Job
from trainer.models.batch import GenerationSlots
from trainer.models.generation import decoder
from trainer.models.generation.logits import GenerationConfig, choose
from trainer.models.shared_prefixes import SharedPrefixes
from trainer.models.stack import Stack
from trainer.serving.batches import unpacked_batch

PROMPTS = [[7, 8, 9], [10, 11, 12, 11, 12, 13, 20, 30, 5], [40], [22, 23, 22, 23, 22]]
# Several end tokens, so that a random model ends at different lengths.
ENDS = {"eos_token_id": [2, 11, 17, 25, 33, 41], "max_new_tokens": 12}
PENALTIES = {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": 3}
LIKE_BART = {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3}
LIKE_BART |= {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 5}


def with_generation(source, folder, options):
    shutil.copytree(source, folder)
    stored = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(
        json.dumps(stored | options | {"_from_model_config": False})
    )
    return str(folder)


def generated(folder, task, precision="float32", xla=False, prompts=PROMPTS, slots=None):
    """Without XLA the shapes are unknown while tracing, as they are on a CPU."""
    job = Job(jobs.config({"Model_name": folder, "Run_task": task}), None)
    model = jobs.loaded_model(job, precision)

    def serve(ids, mask):
        batch = unpacked_batch(ids, mask, None)
        batch.generation_slots = slots
        return job.task.serve(model, batch)

    signature = None if xla else [tf.TensorSpec([None, None], tf.int32)] * 2
    ragged = tf.ragged.constant(prompts)
    function = tf.function(serve, signature, jit_compile=xla, autograph=False)
    ids = function(ragged.to_tensor(), tf.ones_like(ragged).to_tensor())["generated"].numpy()
    return [row[row >= 0].tolist() for row in ids]


def generated_by_transformers(folder, task, prompts=PROMPTS):
    theirs = reference.load(folder, task)
    return [
        theirs.generate(torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)))[
            0, len(ids) if task == "causal_lm" else 1 :
        ].tolist()
        for ids in prompts
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "xla"),
    [
        *((family, {}, False) for family in ("gpt2", "llama", "t5", "flan-t5", "bart", "bert2bert")),
        *((family, {}, False) for family in ("mt5", "electra-decoder")),
        # Far past the window, which the longest prompt is too.
        *((family, {"min_new_tokens": 12}, family == "gemma3") for family in tiny.DECODERS),
        ("gemma2", {"num_beams": 3}, False),
        ("gpt2", PENALTIES, True),
        ("t5", PENALTIES, False),
        ("llama", {"num_beams": 3} | PENALTIES, False),
        ("gpt2", {"num_beams": 2, "length_penalty": 0.5}, False),
        ("flan-t5", {"num_beams": 4, "early_stopping": "never"}, False),
        ("bart", LIKE_BART, True),
        ("bert2bert", {"num_beams": 3, "length_penalty": -1.0}, False),
    ],
    ids=str,
)
def test_batched_prompts_continue_as_each_does_alone_in_transformers(zoo, tmp_path, family, options, xla):
    task = tiny.language_task(family)
    folder = with_generation(zoo.model(family, task), tmp_path / "model", ENDS | options)
    assert generated(folder, task, xla=xla) == generated_by_transformers(folder, task)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "beams", "xla"),
    [("gemma3", 1, True), ("gemma3", 1, False), ("t5", 1, False), ("bart", 1, True), ("llama", 2, True)],
)
def test_sequences_that_share_few_slots_and_outgrow_the_cache_get_transformers_tokens(
    zoo, tmp_path, monkeypatch, family, beams, xla
):
    monkeypatch.setattr(decoder, "_FIRST_NEW_TOKENS", 2)
    monkeypatch.setattr(decoder, "_CAPACITY_STEP", 8)
    rng = random.Random(0)
    distinct = [rng.choices(range(5, 50), k=rng.randint(1, 12)) for _ in range(9)]
    prompts = [ids for ids in distinct for _ in range(rng.choice([1, 1, 2, 5]))]
    task = tiny.language_task(family)
    options = ENDS | {"num_beams": beams, "max_new_tokens": 27, "no_repeat_ngram_size": 1}
    folder = with_generation(zoo.model(family, task), tmp_path / "model", options | {"eos_token_id": [2, 17]})
    wanted = generated_by_transformers(folder, task, prompts)
    assert len(set(map(len, wanted))) > 1 and max(map(len, wanted)) > 8
    assert generated(folder, task, xla=xla, prompts=prompts, slots=GenerationSlots(4, 2)) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma4", "qwen3-moe"])
def test_prompts_with_shared_prefixes_get_transformers_tokens(zoo, tmp_path, family):
    rng = random.Random(0)
    prompts = [[7, 8, 9, 10, 30, 31]]
    for _ in range(11):
        earlier = rng.choice(prompts)
        prompts.append(earlier[: rng.randint(1, len(earlier))] + rng.choices([0, 7, 30], k=rng.randint(0, 5)))
    folder = with_generation(zoo.model(family, "causal_lm"), tmp_path / "model", ENDS | {"max_new_tokens": 4})
    wanted = generated_by_transformers(folder, "causal_lm", prompts)
    assert generated(folder, "causal_lm", prompts=prompts) == wanted


def test_a_token_is_shared_only_if_all_before_it_are():
    ids = tf.constant([[5, 6, 0, 0], [5, 6, 0, 8], [5, 9, 0, 8], [5, 6, 0, 7]])
    shared = SharedPrefixes.of(ids, tf.constant([2, 4, 4, 4]))
    sources = tf.reshape(tf.gather(shared.distinct, shared.copies), [4, 4]).numpy().tolist()
    assert sources == [[0, 1, 0, 0], [0, 1, 6, 7], [0, 9, 10, 11], [0, 1, 6, 15]]


def test_no_work_is_spent_on_copies_of_a_prompt_on_ended_rows_or_beyond_a_window(zoo, tmp_path, monkeypatch):
    prefilled, cached = [], []

    def spying(method, seen, tensor_of):
        def spy(stack, *arguments):
            shape = tf.shape(tensor_of(*arguments))
            tf.numpy_function(lambda found: seen.append(found.tolist()), [shape], [])
            return method(stack, *arguments)

        return spy

    monkeypatch.setattr(Stack, "prefill", spying(Stack.prefill, prefilled, lambda tokens, *_: tokens.ids))
    monkeypatch.setattr(Stack, "decode", spying(Stack.decode, cached, lambda _, __, past, *___: past[0][0]))
    options = {"do_sample": True, "max_new_tokens": 5000, "eos_token_id": [2, 11, 17]}
    folder = with_generation(zoo.model("mistral", "causal_lm"), tmp_path / "model", options)
    answers = generated(folder, "causal_lm", prompts=[PROMPTS[0]] * 6 + [PROMPTS[1]] * 6)
    assert [rows for rows, _ in prefilled] == [2] and len(set(map(tuple, answers))) > 6
    chunks = [-(-len(answer) // decoder.CHUNK_TOKENS) for answer in answers]
    assert len(cached) == max(map(len, answers)) and cached[-1][0] == chunks.count(max(chunks)) < 12
    assert {length for _, _, length, _ in cached} == {decoder.CHUNK_TOKENS}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"do_sample": True, "top_k": 5, "top_p": 0.9} | PENALTIES),
        ("llama", {"num_beams": 3} | PENALTIES),
    ],
)
def test_sampling_beams_and_penalties_work_in_half_precision(zoo, tmp_path, family, options, precision):
    folder = with_generation(
        zoo.model(family, "causal_lm"), tmp_path / "model", options | {"max_new_tokens": 4}
    )
    half, full = generated(folder, "causal_lm", precision), generated(folder, "causal_lm")
    assert sum(ours == wanted for ours, wanted in zip(half, full, strict=True)) >= 3


@pytest.mark.parametrize(
    ("top_k", "top_p", "survivors"), [(0, 1.0, 5), (3, 1.0, 3), (0, 0.8, 2), (0, 0.0, 1)]
)
def test_samples_follow_the_filtered_distribution(top_k, top_p, survivors):
    shares, draws = np.array([0.1, 0.4, 0.05, 0.3, 0.15]), 20_000
    search = GenerationConfig(max_new_tokens=1, temperature=0.5, top_k=top_k, top_p=top_p)
    ids = choose(tf.tile(tf.constant(np.log([shares]), tf.float32), [draws, 1]), search, tf.range(draws), 0)
    wanted = shares**2 * (shares >= np.sort(shares)[-survivors])
    found = np.bincount(ids, minlength=5) / draws
    np.testing.assert_allclose(found, wanted / wanted.sum(), atol=0.012)
    assert not found[wanted == 0].any()


@pytest.mark.slow
def test_samples_depend_on_the_seed_and_not_on_the_batch(zoo, tmp_path):
    settings = zoo.job("causal_lm", Data_predict=zoo.data("causal_lm", 7), Generation_temperature=1.0)
    together = jobs.run(tmp_path, settings, "predict").predictions
    layout = {"Training_batch_size": 3, "Hardware_cpu_replicas": 2}
    assert jobs.run(tmp_path, settings, "predict", **layout).predictions == together
    assert jobs.run(tmp_path, settings, "predict", Run_seed=1).predictions != together
    assert len(together) == 7


@pytest.mark.slow
def test_fsdp_under_xla_refills_its_slots_and_samples_as_one_device_does(zoo, tmp_path):
    """A half-precision product with a float32 result needs XLA, so the loop's body must be compiled."""
    settings = zoo.job("causal_lm", "llama", shallow=True, Data_predict=zoo.data("causal_lm", 7))
    settings |= {"Generation_temperature": 1.0, "Generation_max_new_tokens": 12}
    settings |= {"Model_quantization": "nf4", "Hardware_precision": "bfloat16", "Hardware_xla": True}
    layout = {"Hardware_cpu_replicas": 2, "Hardware_sharding": "full", "Training_micro_batch_size": 2}
    sharded = jobs.run(tmp_path / "sharded", settings, "predict", **layout)
    assert sharded.predictions == jobs.run(tmp_path / "one", settings, "predict").predictions


def test_an_unsupported_generation_setting_is_refused_by_name(zoo, tmp_path):
    folder = with_generation(zoo.model("t5", "seq2seq"), tmp_path / "model", {"bad_words_ids": [[5]]})
    with pytest.raises(trainer.UserError, match="bad_words_ids"):
        jobs.run(tmp_path / "run", zoo.job("seq2seq", Model_name=folder))


@pytest.mark.slow
def test_bert2bert_overfits_eight_pairs_and_stops_here_and_in_pytorch(zoo, tmp_path):
    pairs = [
        {"source": f"w{row} w{row} w{row + 8}", "target": " ".join(tiny.WORDS[20 + row :][: 1 + row % 3])}
        for row in range(8)
    ]
    path, encoder = tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs), zoo.model("bert", "masked_lm")
    settings = {"Run_task": "seq2seq", "Model_name": encoder, "Data_train": path, "Data_predict": path}
    training = {"Training_steps": 250, "Optimizer_learning_rate": 0.01, "Model_dropout": 0.0}
    trained = jobs.run(tmp_path / "run", settings, Model_decoder_name=encoder, **training)
    predictions = jobs.run(tmp_path / "run", settings, "predict", Model_name=trained.model).predictions
    assert [line["text"] for line in predictions] == [pair["target"] for pair in pairs]
    tokenizer, model = tiny.tokenizer("bert"), reference.load(trained.model, "seq2seq")
    ids = model.generate(torch.tensor([tokenizer(pairs[2]["source"])["input_ids"]]))[0]
    assert ids.tolist() == tokenizer(pairs[2]["target"])["input_ids"]
