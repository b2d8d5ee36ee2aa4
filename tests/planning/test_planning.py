"""The memory formula against the GPU compiler's figures, and the plans that are made from it."""

import dataclasses
import functools
import logging

import pytest

from benchmarks.memory import largest_batch
from benchmarks.support import synthetic
from tests.support import jobs
from trainer import UserError, load_config, run
from trainer.commands import plan as plan_command
from trainer.jobs.job import Job
from trainer.planning.activations import MicroBatch
from trainer.planning.memory import GIB, footprint
from trainer.runtime import catalogue
from trainer.runtime.devices import connect


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """A model's config and tokenizer, with no weights."""
    return functools.partial(synthetic.model, root=tmp_path_factory.mktemp("configs"))


@pytest.fixture(scope="module")
def gib_of(folder_of):
    @functools.cache
    def outline(name):
        task = "causal_lm" if name == "gpt2" else "classification"
        job = Job(jobs.config({"Model_name": folder_of(name), "Run_task": task}), "train", with_weights=False)
        return job.build("float16"), job.config.optimizer

    return lambda name, work: footprint(*outline(name), work).total / GIB


def plan_of(*files, **settings):
    return run(load_config(files, jobs.bindings(settings)), "plan")


# A prototype of the step on an H200. It held GPT-2's logits and their gradient whole; this step does not.
LOGITS = 2 * 2 * 16 * 1024 * 50304 / GIB


@pytest.mark.parametrize(
    ("name", "work", "measured"),
    [
        ("bert-base", MicroBatch(32, 48), 2.1),
        ("bert-base", MicroBatch(128, 128), 9.5),
        ("bert-base", MicroBatch(32, 512), 15.4),
        ("bert-base", MicroBatch(128, 128, kernels=("attention",)), 7.8),
        ("bert-base", MicroBatch(32, 512, kernels=("attention",)), 7.8),
        ("gpt2", MicroBatch(16, 1024), 26.1 - LOGITS),
        ("bert-large", MicroBatch(32, 512), 41.3),
        ("bert-large", MicroBatch(32, 512, recompute=True), 10.4),
    ],
)
def test_the_formula_is_at_most_15_percent_above_the_measured_figures(gib_of, name, work, measured):
    assert measured <= gib_of(name, work) <= 1.15 * measured


def test_bert_large_at_512_tokens_on_12_gb(folder_of, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "trainer"):
        plan = plan_of(
            "gin/recipes/bert_large_small_card.gin",
            Model_name=folder_of("bert-large"),
            Hardware_memory_gb=12,
            Run_output_dir=str(tmp_path),
        )
    assert jobs.Output(tmp_path).json("plan.json") == plan
    assert (plan["micro_batch_size"], plan["accumulation_steps"], plan["recompute"]) == (32, 1, True)
    assert (plan["precision"], plan["method"], plan["parameters"]) == ("float16", "formula", 335_143_938)
    assert sum(plan["bytes"].values()) == plan["peak_bytes"] <= 11 * GIB
    assert "up to 32 rows of 512 tokens, recomputation on" in caplog.text


def test_batches_of_32_on_8_gb(folder_of):
    base = {"Model_name": folder_of("bert-base"), "Hardware_memory_gb": 8}
    long = plan_of("gin/tasks/classification.gin", Data_max_length=512, **base)
    paired = plan_of(
        "gin/recipes/bert2bert_simplification.gin", Model_decoder_name=base["Model_name"], **base
    )
    assert paired["row_lengths"] == {"tokens": 128, "targets": 128}
    for plan in (long, paired):
        assert plan["micro_batch_size"] * plan["accumulation_steps"] >= 32
        assert plan["peak_bytes"] <= 8 * GIB and not plan["recompute"]


def test_xlm_roberta_large_on_a_tpu_v3_core(folder_of):
    name = folder_of("xlm-roberta-large")
    plan = plan_of("gin/recipes/xlm_roberta_large.gin", Model_name=name, Hardware_device="tpu-v3")
    assert (plan["device"], plan["precision"]) == ("TPU v3", "bfloat16")
    assert plan["micro_batch_size"] >= 8 and plan["peak_bytes"] <= plan["memory_bytes"] < 16 * GIB


@pytest.mark.parametrize(
    ("name", "length", "cards", "gib", "sharding"),
    [
        ("llama3-8b", 2048, 1, 12, "none"),
        ("llama3-8b", 16384, 1, 24, "none"),
        ("llama3-70b", 2048, 2, 40, "full"),
    ],
)
def test_qlora_fits_llama_3_on_small_cards(folder_of, name, length, cards, gib, sharding):
    qlora = {"Run_task": "causal_lm", "Model_quantization": "nf4", "Model_lora_rank": 16}
    hardware = {"Hardware_devices": cards, "Hardware_memory_gb": gib - 1}  # The driver takes some.
    plan = plan_of(Model_name=folder_of(name), Data_max_length=length, **qlora, **hardware)
    assert (plan["sharding"], plan["recompute"]) == (sharding, True)
    assert plan["peak_bytes"] <= plan["memory_bytes"]


@pytest.mark.parametrize("kernels", [(), ("attention",)])
def test_long_rows_need_memory_in_proportion_to_their_length(gib_of, kernels):
    shortest, middle, longest = (
        gib_of("bert-base", MicroBatch(1, length, kernels=kernels)) for length in (8192, 16384, 24576)
    )
    assert longest - middle == pytest.approx(middle - shortest)


def test_a_plan_for_long_rows_covers_the_scores_that_shorter_rows_store(gib_of):
    short = gib_of("bert-base", MicroBatch(8, 1024))
    assert gib_of("bert-base", MicroBatch(8, 1032)) == short
    assert gib_of("bert-base", MicroBatch(8, 1032, one_shape=True)) < short


def test_each_saving_shows_where_it_should(folder_of):
    def bytes_with(**settings):
        card = {"Hardware_memory_gb": 80, "Hardware_kernels": "off"}
        return plan_of(Model_name=folder_of("bert-small"), **card, **settings)["bytes"]

    full, top = bytes_with(), bytes_with(Model_trainable_layers=1)
    lora, adafactor = bytes_with(Model_lora_rank=8), bytes_with(Optimizer_name="adafactor")
    assert top["gradients"] < full["gradients"] / 4 and top["activations"] < full["activations"] / 3
    assert lora["moments"] < full["moments"] / 20 and lora["weights"] < full["weights"] / 2
    assert adafactor["moments"] < full["moments"] / 100 and adafactor["gradients"] == full["gradients"]


def test_the_largest_micro_batch_is_chosen_and_recomputation_only_when_one_row_needs_it(zoo):
    planner = jobs.session(zoo.job(Model_name=zoo.model(num_hidden_layers=4), Hardware_memory_gb=2)).planner
    needs = planner.footprint
    assert planner.target.memory_bytes == 2 * GIB

    def chosen(memory):
        planner.target = dataclasses.replace(planner.target, memory_bytes=memory)
        plan = planner.plan()
        return plan.micro_batch_size, plan.recompute

    assert chosen(needs(8, False).total) == (8, False)
    assert chosen(needs(3, False).total) == (3, False)
    assert chosen(needs(3, False).total - 1) == (2, False)
    assert chosen(needs(1, False).total) == (1, False)
    assert chosen(needs(1, False).total - 1)[1] is True


def test_the_messages_when_it_cannot_fit(folder_of):
    settings = {"Model_name": folder_of("bert-small"), "Data_max_length": 512}
    needed = r"One row of 512 tokens needs about 0\.\d+ GiB \(weights .*has 0\.25 GiB.*lora_rank.*adafactor"
    with pytest.raises(UserError, match=needed):
        plan_of(Hardware_memory_gb=0.25, **settings)
    with pytest.raises(UserError, match="A micro-batch of 32 rows.*a lower Training.micro_batch_size"):
        plan_of(Hardware_memory_gb=0.75, Training_micro_batch_size=32, **settings)
    with pytest.raises(UserError, match="not known. Did you mean.*H100"):
        plan_of(Hardware_device="H1000", **settings)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla T4", "T4"),
        ("K80", None),
    ],
)
def test_cards_are_known_by_their_drivers_names(name, entry):
    assert catalogue.known_name(name) == entry


@pytest.mark.parametrize("task", ["tagging", "question_answering", "masked_lm", "causal_lm", "seq2seq"])
def test_every_task_plans_with_and_without_its_data(zoo, task):
    settings = zoo.job(task, Data_max_length=None)
    here, absent = plan_of(**settings), plan_of(**settings | {"Data_train": None, "Hardware_device": "T4"})
    assert (here["device"], here["method"], absent["device"]) == ("CPU", "formula", "T4")
    assert here["row_lengths"]["tokens"] <= absent["row_lengths"]["tokens"] + 7


def test_a_present_cards_compiler_gives_the_peak(zoo, monkeypatch):
    """The CPU's compiler stands in for a card's."""
    monkeypatch.setattr(
        plan_command,
        "connect_job",
        lambda config, _: dataclasses.replace(connect(config.hardware), kind="GPU"),
    )
    plan = plan_of(**zoo.job(Hardware_xla=None, Model_trainable_layers=0))
    assert plan["method"] == "compiler"
    assert plan["peak_bytes"] > sum(plan["bytes"][part] for part in ("weights", "moments", "gradients"))


@pytest.mark.slow
def test_the_documented_table_is_current():
    assert "\n".join(largest_batch.table()) in (jobs.ROOT / "docs" / "memory.md").read_text()
