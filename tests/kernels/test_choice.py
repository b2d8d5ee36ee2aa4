"""Which path a job takes. A pretended H100 runs the kernels in the interpreter."""

import dataclasses
import sys
import types

import pytest

from tests.kernels.interpreter import Interpreter
from tests.support import jobs
from trainer.config import Hardware
from trainer.jobs.job import Job
from trainer.kernels import KernelError, compilation
from trainer.planning.kernels import check
from trainer.planning.kernels import choice as kernel_choice
from trainer.planning.kernels.check import KernelSupport
from trainer.runtime import devices, machine
from trainer.runtime.devices import Card

H100 = Card("NVIDIA H100", 90)
FOR_A_CLASSIFIER = ["attention", "norm", "activation"]


def python(code):
    return [sys.executable, "-c", code]


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Gives the launcher. The check passes unless a test says otherwise."""
    launcher = Interpreter()
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(check, "visible_cards", lambda: [H100])
    monkeypatch.setattr(check, "TRIALS", python("print({})"))
    monkeypatch.setattr(kernel_choice, "XlaLauncher", lambda capability: launcher)
    check.check_kernel_support.cache_clear()
    check._run_trials.cache_clear()
    yield launcher
    check.check_kernel_support.cache_clear()
    check._run_trials.cache_clear()


@pytest.fixture(scope="module")
def settings(zoo):
    half = {"Hardware_precision": "float16", "Hardware_xla": None, "Hardware_static_shapes": True}
    return zoo.job(shallow=True, Training_steps=2, Training_batch_size=2, **half)


@pytest.fixture(scope="module")
def plain(settings, tmp_path_factory):
    return jobs.run(tmp_path_factory.mktemp("plain"), settings)


@pytest.mark.slow
def test_kernels_are_the_default_and_give_the_plain_paths_losses(plain, card, settings, tmp_path, caplog):
    caplog.set_level("INFO", "trainer")
    output = jobs.run(tmp_path / "run", settings)
    assert output.json("status.json")["kernels"] == FOR_A_CLASSIFIER
    assert "ours for attention, norm, activation" in caplog.text
    assert {kernel for kernel, _ in card.launched} == set(FOR_A_CLASSIFIER)
    assert output.losses == pytest.approx(plain.losses, rel=0.01)


@pytest.mark.slow
def test_a_wrong_kernel_is_left_out(plain, card, settings, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(check, "TRIALS", [sys.executable, "-m", "tests.kernels.wrong_norm"])
    output = jobs.run(tmp_path / "run", settings)
    assert "without our GPU kernels for norm, which is slower: its result 'gradient of stream'" in caplog.text
    assert output.json("status.json")["kernels"] == ["attention", "activation"]
    assert {kernel for kernel, _ in card.launched} == {"attention", "activation"}
    assert output.losses == pytest.approx(plain.losses, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "changes", "reason"),
    [
        (machine, {"package_version": lambda name: None}, "Triton is not installed"),
        (check, {"TRIALS": python("import os; os.abort()")}, "check was ended by signal 6"),
        (check, {"TRIALS": python("raise OSError('no driver')")}, "check failed (OSError: no driver)"),
        (
            check,
            {"TRIALS": python("import time; time.sleep(99)"), "TRIAL_SECONDS": 0.2},
            "within 0.2 s",
        ),
    ],
    ids=["no Triton", "abort", "exception", "hang"],
)
def test_a_check_that_cannot_pass_leads_to_the_plain_path(
    plain, card, settings, tmp_path, monkeypatch, caplog, where, changes, reason
):
    for name, value in changes.items():
        monkeypatch.setattr(where, name, value)
    output = jobs.run(tmp_path / "run", settings)
    (warning,) = (each.getMessage() for each in caplog.records if "GPU kernels for" in each.getMessage())
    assert reason in warning
    assert output.json("status.json")["kernels"] == [] and not card.launched
    assert output.losses == plain.losses


@pytest.mark.slow
def test_a_kernel_that_does_not_compile_for_this_model_is_given_up(plain, card, settings, tmp_path, caplog):
    def refuse(launch, results):
        if (launch.kernel, launch.function) == ("attention", "backward"):
            raise KernelError("attention", "it needs too much shared memory")
        return results

    card.spoil = refuse
    output = jobs.run(tmp_path / "run", settings)
    assert "kernel for attention, which is slower: it needs too much shared memory" in caplog.text
    assert output.losses == pytest.approx(plain.losses, rel=0.01)


def test_only_a_pass_is_remembered_and_only_for_its_card_and_versions(card, monkeypatch):
    def fails_with(trials, precision="float16"):
        monkeypatch.setattr(check, "TRIALS", python(trials))
        check.check_kernel_support.cache_clear()
        check._run_trials.cache_clear()
        return bool(check.check_kernel_support(Hardware(), precision).failures)

    assert fails_with("exit(1)")
    assert not fails_with("print({})")
    assert not fails_with("exit(1)")
    assert fails_with("exit(1)", "bfloat16")
    for where, name, other in [
        (check, "visible_cards", [Card("NVIDIA H200", 90)]),
        (check.compilation_cache, "toolchain", "another driver or TensorFlow"),
        (compilation, "toolchain", "another Triton"),
    ]:
        with monkeypatch.context() as changed:
            changed.setattr(where, name, lambda other=other: other)
            assert fails_with("exit(1)")


def test_the_check_runs_before_the_devices_are_taken(card, settings, tmp_path, monkeypatch):
    mark = tmp_path / "checked"
    monkeypatch.setattr(check, "TRIALS", python(f"open({str(mark)!r}, 'w'); print({{}})"))

    class Connecting(BaseException):
        pass

    def connect(hardware, need):
        assert mark.exists()
        raise Connecting

    monkeypatch.setattr(devices, "_on_cpus_or_gpus", connect)
    with pytest.raises(Connecting):
        jobs.run(tmp_path / "run", settings)


def choice_for(settings, **more):
    job = Job(jobs.config(settings, **more), "train")
    checked = check.check_kernel_support(job.config.hardware, job.config.hardware.precision)
    return kernel_choice.choose_kernels(job.config, job.build("float16").spec, checked)


@pytest.mark.parametrize(
    ("setting", "kernels", "words"),
    [
        ({"Hardware_kernels": "off"}, [], 'the plain path: Hardware.kernels is "off"'),
        (
            {"Hardware_fused_attention": "off"},
            ["norm", "activation"],
            "the plain path for attention: Hardware",
        ),
        ({"Hardware_fused_attention": "auto"}, FOR_A_CLASSIFIER, "ours for attention"),
        ({"Model_recompute": True}, FOR_A_CLASSIFIER, "ours for"),
        ({"Hardware_precision": "float32"}, [], "need half precision"),
        ({"Hardware_xla": False}, [], "need XLA"),
    ],
    ids=str,
)
def test_settings(card, settings, setting, kernels, words):
    choice = choice_for(settings, **setting)
    assert list(choice.kernels) == kernels and words in choice.describe()


def test_t5s_learnt_bias_and_an_old_card_are_named(card, zoo, settings, monkeypatch):
    described = choice_for(zoo.job("seq2seq", Hardware_xla=None, Hardware_precision="float16")).describe()
    assert "the plain path for self-attention: this model learns a bias" in described
    monkeypatch.setattr(check, "visible_cards", lambda: [Card("Tesla T4", 75)])
    assert "compute capability 8.0" in choice_for(settings).describe()


def test_workers_take_only_the_kernels_that_all_can_use(settings, monkeypatch, caplog):
    job = Job(jobs.config(settings), "train")
    spec = job.build("float16").spec
    sound = KernelSupport(90)
    verdicts = [sound, dataclasses.replace(sound, failures={"norm": "it does not run"})]
    sent = []

    def gather(own):
        sent.append(own)
        return sent

    runtime = types.SimpleNamespace(
        hosts=types.SimpleNamespace(all_gather=gather), capability=90, precision="float16"
    )
    # The second round sees what every worker sent in the first.
    for _ in range(2):
        choices = []
        for own in verdicts:
            monkeypatch.setattr(kernel_choice, "check_kernel_support", lambda *_, own=own: own)
            support = kernel_choice.agree_on_kernel_support(job.config.hardware, runtime)
            choices.append(kernel_choice.choose_kernels(job.config, spec, support))
    assert [choice.kernels for choice in choices] == [("attention", "activation")] * 2
    assert "another worker cannot use it" in caplog.text


def test_another_workers_old_card_rules_the_kernels_out_with_no_late_check(card, settings, monkeypatch):
    job = Job(jobs.config(settings), "train")
    monkeypatch.setattr(compilation, "run_child", lambda *_, **__: pytest.fail("the devices are taken"))
    hosts = types.SimpleNamespace(all_gather=lambda own: [own])
    runtime = types.SimpleNamespace(hosts=hosts, capability=75, precision="float16")
    support = kernel_choice.agree_on_kernel_support(job.config.hardware, runtime)
    choice = kernel_choice.choose_kernels(job.config, job.build("float16").spec, support)
    assert not choice.kernels and "compute capability 8.0" in choice.describe()
