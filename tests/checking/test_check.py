"""--mode=check passes where the layout is right, and names the feature where it is not."""

import dataclasses
import json
import os
import shutil
import time
import weakref

import numpy as np
import pytest
import tensorflow as tf

import trainer
from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs, pod
from tests.support.forks import fork_server
from tests.support.gcs import emulated_gcs
from trainer import TrainerError, storage
from trainer.checking import comparison, layouts, stage, workload
from trainer.checking.comparison import TOLERANCES, Measurement, measure_errors
from trainer.checking.layouts import Layout
from trainer.checkpoints.train_state import TrainState
from trainer.jobs.job import Job, training_job
from trainer.jobs.session import Session
from trainer.layers.dropout import DropoutRng
from trainer.planning.planner import Planner, Target, row_widths
from trainer.runtime.devices import connect
from trainer.tasks.classification.task import Classification

SLOW_REFERENCE_SECONDS = 12


@pytest.fixture(scope="module")
def settings(zoo):
    return zoo.job(shallow=True)


def check(folder, settings, **more):
    return trainer.run(jobs.config(settings, Run_output_dir=str(folder), **more), "check")


def failed_check(folder, settings, **more):
    with pytest.raises(TrainerError, match="The check failed") as failure:
        check(folder, settings, **more)
    assert failure.value.exit_code == 1
    report = jobs.Output(folder).json("check.json")
    assert not report["passed"] and report["first_disagreement"] in str(failure.value)
    return report


def results(report):
    return {row["name"]: row["result"] for row in report["rows"]}


def contents(folder):
    return {name: (folder / name).read_bytes() for name in storage.list_files(str(folder))}


def key_dropout_by_place_in_row(monkeypatch):
    """Right while each example has a row of its own, and wrong once they are packed."""
    over = DropoutRng.over

    def by_place(self, examples, positions=0):
        if tf.is_tensor(positions) and positions.shape.rank == 2:
            positions = tf.cumsum(tf.ones_like(positions), axis=1, exclusive=True)
        return over(self, examples, positions)

    monkeypatch.setattr(DropoutRng, "over", by_place)


def spoil_recomputation(set_attribute=setattr, fault="nan"):
    losses = Classification.losses

    def spoil_losses(self, *arguments):
        found = losses(self, *arguments)
        if self.config.model.recompute and fault == "error":
            raise tf.errors.InternalError(None, None, "at /home/someone")
        return {term: loss * (np.nan if self.config.model.recompute else 1) for term, loss in found.items()}

    set_attribute(Classification, "losses", spoil_losses)


# Right layouts.


@pytest.mark.slow
def test_replicas_pass_and_a_stopped_run_in_the_folder_is_unharmed(settings, tmp_path, caplog):
    settings = settings | {"Hardware_cpu_replicas": 2, "Training_micro_batch_size": 1}
    folder = tmp_path / "run"
    jobs.run(folder, settings, Training_steps=2)
    shutil.rmtree(folder / "model")
    before = contents(folder)
    caplog.set_level("INFO", "trainer")

    report = check(folder, settings)

    found = results(report)
    assert (found["as planned"], found["save and resume"]) == ("agrees", "agrees")
    assert [name for name in found if found[name] == "included"] == ["packing", "replicas", "accumulation"]
    assert found["kernels"] == found["sharding"] == "not used"
    assert "replicas (2)" in caplog.text and "tolerance" in caplog.text
    assert report["step_seconds"] > 0 and report["versions"]["keras"]

    after = contents(folder)
    text = after.pop("check.json").decode()
    assert json.loads(text) == report
    assert not any(word in text for word in ("/", "blue", "w12"))
    assert after.keys() - before.keys() == {"config-check.gin"}
    assert [name for name in before if after[name] != before[name]] == [".trainer-wrote.json"]
    assert jobs.run(folder, settings, Training_steps=3).json("status.json")["resumed_from"] == 2


@pytest.mark.slow
def test_a_few_layers_get_the_sharding_that_the_full_model_needs(zoo, tmp_path):
    settings = zoo.job(Model_name=zoo.model(num_hidden_layers=24), Hardware_cpu_replicas=2)
    job = Job(jobs.config(settings, Hardware_sharding="full"), "train")
    train = job.datasets.for_training()[0]
    target = Target("CPU", "CPU", 2, "float32", 2**40)
    planner = Planner(job.task, job.build("float32"), train.split, row_widths(job.task, train), target)
    needed = planner.with_sharding("full").footprint(1, True).total

    report = check(tmp_path, settings, Hardware_memory_gb=(needed + 1) / 2**30)

    assert (report["job"]["layers"], report["job"]["checked"]["layers"]) == ([24], [2])
    assert (report["layout"]["sharding"], report["layout"]["recompute"]) == ("full", True)
    assert results(report)["save and resume"] == "agrees"
    assert set(os.listdir(tmp_path)) == {
        ".lock",
        ".trainer-wrote.json",
        "check.json",
        "config.gin",
        "status.json",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "more"),
    [
        ("classification", {"Hardware_precision": "float16", "Hardware_cpu_replicas": 2}),
        ("seq2seq", {"Hardware_precision": "bfloat16", "Optimizer_name": "adafactor"}),
        ("embedding", {"Hardware_static_shapes": True, "Training_steps_per_call": 4}),
    ],
)
def test_other_layouts_and_tasks_pass(zoo, tmp_path, task, more):
    report = check(tmp_path, zoo.job(task, shallow=True, **more))
    assert report["layout"]["precision"] == more.get("Hardware_precision", "float32")
    assert results(report)["save and resume"] == "agrees"


@pytest.mark.slow
def test_a_reference_model_scores_one_batch_and_leaves_nothing_in_the_cache(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    settings = zoo.job("preference", Model_name=zoo.model("gpt2", "causal_lm", n_layer=3), Model_lora_rank=2)
    training_job(jobs.config(settings))
    cached = storage.list_files(str(tmp_path / "cache"))
    assert check(tmp_path / "run", settings)["passed"]
    assert storage.list_files(str(tmp_path / "cache")) == cached


@pytest.mark.slow
def test_on_gcs_the_checkpoint_is_removed_again(settings, monkeypatch):
    monkeypatch.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.01)
    with emulated_gcs() as gcs:
        folder = f"{gcs.url}/run"
        assert results(check(folder, settings))["save and resume"] == "agrees"
        assert storage.list_files(folder) == [
            ".trainer-wrote.json",
            "check.json",
            "config.gin",
            "status.json",
        ]


@pytest.mark.slow
def test_a_model_that_rounds_more_than_most_gets_wider_tolerances(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(TOLERANCES, "bfloat16", dataclasses.replace(TOLERANCES["bfloat16"], gradient=1e-5))
    report = check(tmp_path, settings, Hardware_precision="bfloat16")
    (row,) = (row for row in report["rows"] if row["name"] == "as planned")
    assert row["tolerances"]["gradient"] == pytest.approx(3 * row["rounding"]["gradient"])
    assert 1e-5 < row["errors"]["gradient"] < row["tolerances"]["gradient"] < 0.1


# Wrong ones.


@pytest.mark.slow
def test_a_wrong_dropout_is_caught_in_half_precision_and_traced_to_packing(settings, tmp_path, monkeypatch):
    key_dropout_by_place_in_row(monkeypatch)
    earlier = []
    begin = Session.__init__

    def begin_once_the_last_is_freed(self, *arguments, **options):
        assert not any(model() for model in earlier)
        begin(self, *arguments, **options)
        earlier.append(weakref.ref(self.model))

    monkeypatch.setattr(Session, "__init__", begin_once_the_last_is_freed)
    report = failed_check(tmp_path, settings, Hardware_precision="bfloat16", Hardware_cpu_replicas=2)
    found = results(report)
    assert report["first_disagreement"] == "packing"
    assert (found["as planned"], found["packing"]) == ("disagrees", "disagrees")
    assert found["replicas"] == found["precision"] == "not run"


@pytest.mark.slow
def test_a_resume_that_loses_the_moments_is_named(settings, tmp_path, monkeypatch):
    write = TrainState.write_parts

    def write_all_but_one_moment(self, buffer, read):
        if buffer.kind != "square":
            write(self, buffer, read)

    monkeypatch.setattr(TrainState, "write_parts", write_all_but_one_moment)
    report = failed_check(tmp_path, settings)
    assert (report["first_disagreement"], results(report)["as planned"]) == ("save and resume", "agrees")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["nan", "error"])
def test_a_device_that_gives_nan_or_raises_fails_with_a_report(settings, tmp_path, monkeypatch, fault):
    spoil_recomputation(monkeypatch.setattr, fault)
    report = failed_check(tmp_path, settings, Model_recompute=True, Data_pack=False)
    assert report["first_disagreement"] == "recomputation"
    assert "someone" not in json.dumps(report)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_figures_that_are_all_zero_or_not_finite_agree_with_nothing(value):
    def measure(value):
        arrays = {"weight": np.full(3, value, np.float32)}
        return Measurement([value], [value], arrays, arrays, arrays)

    assert measure(value).defect and not measure(1.0).defect
    for reference in (measure(1.0), measure(value)):
        assert not measure_errors(measure(value), reference).are_within(TOLERANCES["bfloat16"])


def test_a_sample_of_a_large_table_meets_every_row_and_column():
    rows, columns = np.indices((4096, 1024), np.float32)
    sampled = comparison.sample_state({"weights/rows": rows, "weights/columns": columns}, "weights")
    assert len(sampled["rows"]) < rows.size / 3
    assert (len(np.unique(sampled["rows"])), len(np.unique(sampled["columns"]))) == rows.shape


def test_features_come_on_one_at_a_time_but_for_those_that_a_tpu_needs():
    on_gpus = Layout("GPU", xla=True, replicas=2, precision="float16", kernels=("norm",))
    stages = list(layouts.switch_on_features(on_gpus))
    assert [names for names, _ in stages] == [
        ("device",),
        ("XLA",),
        ("replicas",),
        ("precision",),
        ("kernels",),
    ]
    assert stages[2][1] == Layout("GPU", xla=True, replicas=2) and stages[-1][1] == on_gpus

    on_tpu = dataclasses.replace(on_gpus, device="TPU", static_shapes=True, kernels=())
    first, second = (names for names, _ in layouts.switch_on_features(on_tpu))
    assert (first, second) == (("device", "XLA", "static shapes", "replicas"), ("precision",))


# Several processes.


def slow_the_reference():
    finish_steps = stage.Stage.finish_steps

    def finish_slowly(self):
        if self.layout == layouts.REFERENCE:
            time.sleep(SLOW_REFERENCE_SECONDS)
        return finish_steps(self)

    stage.Stage.finish_steps = finish_slowly


@pytest.fixture(scope="module")
def forks():
    with fork_server() as forks:
        yield forks


def start_workers(forks, folders, settings, first):
    ports = free_ports(2)
    return [
        forks.start(folder, settings, None, tf_config(ports, index), first=first, mode="check")
        for index, folder in enumerate(folders)
    ]


@pytest.mark.slow
def test_two_sharded_workers_pass_though_the_reference_outlasts_their_timeout(forks, settings, tmp_path):
    more = {"Hardware_sharding": "optimizer", "Hardware_peer_timeout_seconds": SLOW_REFERENCE_SECONDS}
    for worker in start_workers(forks, [tmp_path] * 2, settings | more, slow_the_reference):
        worker.assert_ends(0)
    report = jobs.Output(tmp_path).json("check.json")
    assert (report["devices"]["workers"], report["layout"]["sharding"]) == (2, "optimizer")
    assert results(report)["save and resume"] == "agrees"


@pytest.mark.slow
def test_two_workers_both_exit_with_1_and_name_the_feature(forks, settings, tmp_path):
    more = {"Model_recompute": True, "Hardware_sharding": "optimizer"}
    for worker in start_workers(forks, [tmp_path] * 2, settings | more, spoil_recomputation):
        worker.assert_ends(1, "first at: recomputation")
    found = results(jobs.Output(tmp_path).json("check.json"))
    assert (found["packing"], found["replicas"], found["sharding"]) == ("agrees", "agrees", "not run")


@pytest.mark.slow
def test_workers_with_no_shared_folder_resume_through_the_chief(forks, settings, tmp_path):
    for worker in start_workers(forks, [tmp_path / "one", tmp_path / "other"], settings, None):
        worker.assert_ends(0)
    assert results(jobs.Output(tmp_path / "one").json("check.json"))["save and resume"] == "agrees"


@pytest.mark.slow
def test_a_pods_coordinator_computes_the_reference_itself(forks, settings, tmp_path):
    addresses = [f"127.0.0.1:{port}" for port in free_ports(2)]
    on_pod = settings | {
        "Hardware_tpu_name": ",".join(f"grpc://{address}" for address in addresses),
        "Hardware_xla": None,
    }
    with pod.start_hosts(addresses, tmp_path) as hosts:
        assert hosts.stdout.readline() == "ready\n"
        environment = {"COORDINATOR_FOLDER": str(tmp_path)}
        forks.start("run", on_pod, None, environment, first=pod.coordinate, mode="check").assert_ends(0)
    report = jobs.Output(tmp_path / "run").json("check.json")
    assert (report["layout"]["device"], report["layout"]["precision"]) == ("TPU", "bfloat16")


# The smaller job.


def load_truncated(settings, **more):
    """The model of a few layers, with its starting weights."""
    job = workload.build_job(jobs.config(settings, **more))
    return Session(job, connect(job.config.hardware), job.datasets.for_training()[0])


DEEP = {
    "albert": ("classification", {"num_hidden_layers": 5}, [2]),
    "deberta-v2": ("classification", {"num_hidden_layers": 5}, [2]),
    "gemma3": ("causal_lm", {"num_hidden_layers": 7, "sliding_window_pattern": 6}, [2]),
    "t5": ("seq2seq", {"num_layers": 3, "num_decoder_layers": 4}, [2, 2]),
    "bart": ("seq2seq", {"decoder_layers": 3}, [1, 2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", DEEP)
def test_the_first_layers_keep_their_weights_and_every_type_of_layer_remains(zoo, family):
    task, depth, kept = DEEP[family]
    settings = zoo.job(task, family, Model_name=zoo.model(family, task, **depth))
    full = jobs.session(settings)
    truncated = load_truncated(settings)
    stacks = truncated.job.architecture.spec.stacks
    assert [stack.layers for stack in stacks] == kept
    assert {stacks[0].layer_type_of(layer) for layer in range(kept[0])} == set(
        full.job.architecture.spec.body.layer_types
    )
    weights = full.state()
    for name, tensor in truncated.state().items():
        np.testing.assert_array_equal(tensor, weights[name], err_msg=name)


def trained_blocks(session):
    names = (name.split(".") for name in session.state() if name.startswith("weights/body.blocks."))
    return {int(parts[2]) for parts in names}


@pytest.mark.slow
def test_frozen_layers_adapters_and_teachers_survive_the_truncation(zoo, tmp_path):
    deep = zoo.model("gpt2", "causal_lm", n_layer=4, n_inner=8)
    settings = zoo.job("causal_lm", Model_name=deep)
    for trainable, blocks in ((3, {1}), (4, {0, 1})):
        assert trained_blocks(load_truncated(settings, Model_trainable_layers=trainable)) == blocks
    assert load_truncated(settings, Distillation_teacher=deep).job.teacher.architecture.spec.body.layers == 2

    lora = {"Model_lora_rank": 2, "Model_lora_targets": r".*\.[03]\.attn\.c_attn"}
    assert trained_blocks(load_truncated(settings | lora)) == {0, 1}
    adapter = jobs.run(tmp_path, settings | lora, Training_steps=2).path("adapter")
    state = load_truncated(settings, Model_adapter=adapter).state()
    assert state["weights/body.blocks.0.attention.qkv.lora_b"].any()
    assert "weights/body.blocks.1.attention.qkv.lora_b" in state


@pytest.mark.slow
def test_a_large_batch_of_long_rows_is_reduced_and_still_accumulates(zoo, tmp_path):
    path = tmp_path / "long.txt"
    path.write_text("w1 w2 w3 w4 w5 w6 w7 .\n" * 20_000)
    model = zoo.model("gpt2", "causal_lm", n_positions=4096)
    more = {"Data_train": str(path), "Data_max_length": 4096, "Training_batch_size": 32}
    job, train, _ = training_job(jobs.config(zoo.job("causal_lm", Model_name=model, **more)))

    reduced = workload.prepare_workload(job, train, 2, tmp_path)

    assert (len(reduced.batch.examples), reduced.batch.examples.streams["tokens"]["longest"]) == (4, 1024)
    for planned, scaled in ((8, 1), (16, None)):
        layout = Layout(replicas=2, micro_batch_size=planned)
        assert workload.scale_micro_batch(job, train, reduced, layout) == scaled
