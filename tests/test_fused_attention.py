"""What a CPU can show of cuDNN's attention: the rules, the start-up check, and the calls that are emitted."""

import dataclasses
import json
import logging
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests import jobs
from trainer import UserError
from trainer.engine import compiler, fusion, fusion_check
from trainer.engine.fusion_check import Mismatch, Trial
from trainer.engine.planning import Planner, Target
from trainer.engine.step import with_flags
from trainer.layers import fused_attention
from trainer.runtime.xla_flags import COMMAND_BUFFERS

GPU = Target("GPU", "a card", 1, "float16", 2**33)
TRIAL = Trial(4, 4, 2, 16, 16, 8, causal=False, cross=False, packed=True, dropout=0.0, dtype="float16")
PASSES = [sys.executable, "-c", "print('passed')"]


class Cudnn:
    """Stands in for the custom calls, reading their operands in the order that XLA does."""

    def __init__(self, ignores_mask=False, wrong_gradient=False, masks="counted"):
        self.ignores_mask, self.wrong_gradient, self.masks, self.calls = (
            ignores_mask,
            wrong_gradient,
            masks,
            [],
        )
        self.counts = [0, 0]  # of forward and of backward calls

    def __call__(self, name, operands, specs, config):
        settings, backward = json.loads(config)["cudnn_fmha_backend_config"], name.endswith("Backward")
        self.calls.append((name, settings))
        inputs, rest = operands[:3], list(operands[5 if backward else 3 :])
        bias = rest.pop(0) if "Bias" in name else None
        lengths = rest[-1] if settings["mask_type"] == "PADDING" else None
        assert len(rest) == backward + 2 * (lengths is not None)
        assert settings["intermediate_tensor_shape"]["dimensions"] == [
            *inputs[0].shape[:3],
            inputs[1].shape[2],
        ]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = self.attend(*inputs, bias, lengths, settings, backward)
        if not backward:
            return output, tf.zeros(specs[1].shape), None
        gradients = tape.gradient(output, inputs, operands[4])
        return gradients[0] * (1.1 if self.wrong_gradient else 1), *gradients[1:], None

    def attend(self, queries, keys, values, bias, lengths, settings, backward):
        wide = [
            tf.repeat(tf.cast(each, tf.float32), queries.shape[1] // each.shape[1], 1)
            for each in (queries, keys, values)
        ]
        scores, places = tf.matmul(*wide[:2], transpose_b=True), tf.range(keys.shape[2])
        if bias is not None and not self.ignores_mask:
            scores += tf.cast(bias, tf.float32)
        if lengths is not None and not self.ignores_mask:
            scores = tf.where(places < lengths[:, None, None, None], scores, -1e9)
        if settings["mask_type"] == "CAUSAL":
            scores = tf.where(places[:, None] >= places, scores, -1e9)
        weights = tf.nn.softmax(scores)
        if rate := settings["dropout_rate"]:
            self.counts[backward] += self.masks != "frozen"
            count = self.counts[backward] + backward * (self.masks == "apart")
            drawn = tf.random.stateless_uniform(weights.shape, [count, settings["seed"]])
            weights *= tf.cast(drawn >= rate, tf.float32) / (1 - rate)
        return tf.cast(tf.matmul(weights, wide[2]), queries.dtype)


@pytest.fixture
def cudnn(monkeypatch):
    def install(**faults):
        stand_in = Cudnn(**faults)
        monkeypatch.setattr(fused_attention.xla, "custom_call_v2", lambda *given: stand_in(*given))
        return stand_in

    return install


@pytest.fixture
def uncompiled(monkeypatch):
    """Compiling is most of the check's time, and the stand-in needs none."""
    monkeypatch.setattr(fusion_check.tf, "function", lambda **_: lambda function: _on_tensors(function))


def _on_tensors(function):
    return lambda *arrays: function(*tf.nest.map_structure(tf.constant, arrays))


def plan_on(target, settings):
    session = jobs.session(settings, Hardware_xla=None)
    planner = session.planner
    planner = Planner(planner.task, planner.model, planner.split, planner.widths, target)
    return fusion.checked_plan(planner, session.train, session.runtime)


@pytest.mark.parametrize(
    ("target", "settings", "notice"),
    [
        (GPU, {"Model_attention_dropout": 0.0}, "is fused"),
        (GPU, {"Hardware_fused_attention": "with_dropout"}, "is fused"),
        (GPU, {}, "has attention dropout"),
        (GPU, {"task": "seq2seq", "Model_dropout": 0.0}, "learns an attention bias"),
        (GPU, {"task": "causal_lm", "family": "llama"}, "multiple of 8"),
        (dataclasses.replace(GPU, precision="float32"), {"Model_dropout": 0.0}, "half precision"),
        (GPU, {"Model_dropout": 0.0, "Hardware_fused_attention": "off"}, None),
        (dataclasses.replace(GPU, kind="TPU"), {"Model_dropout": 0.0}, None),
    ],
)
def test_when_it_is_used(zoo, monkeypatch, caplog, target, settings, notice):
    monkeypatch.setattr(fusion, "CHECK", PASSES)
    monkeypatch.setenv("XLA_FLAGS", COMMAND_BUFFERS)
    with caplog.at_level(logging.INFO, "trainer"):
        plan = plan_on(target, zoo.job(**settings))
    assert plan.fused_attention == (notice == "is fused")
    assert notice in caplog.text if notice else "Attention" not in caplog.text


def test_its_dropout_needs_the_command_buffer_flag(zoo, monkeypatch, caplog):
    monkeypatch.setattr(fusion, "CHECK", PASSES)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    assert not plan_on(GPU, zoo.job(Hardware_fused_attention="with_dropout")).fused_attention
    assert COMMAND_BUFFERS in caplog.text


def test_its_dropout_rules_out_recomputation(zoo):
    settings = zoo.job(Hardware_fused_attention="with_dropout")
    with pytest.raises(UserError, match="Model.recompute cannot be used"):
        jobs.session(settings, Model_recompute=True)
    session = jobs.session(settings)
    with pytest.raises(UserError, match='Model.recompute=True and Hardware.fused_attention="auto"'):
        session.planner.smaller(session.plan, 1)


@pytest.mark.parametrize(
    ("script", "notice"),
    [
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "ended by signal 9"),
        ("print('the output is 9% off'); raise SystemExit(1)", "the output is 9% off"),
        ("print('passed'); raise SystemExit(134)", "failed"),
        ("pass", "no message"),
        ("import time; time.sleep(60)", "did not end within 1 s"),
        (None, "no GPU is visible"),
    ],
)
def test_a_failed_check_leaves_the_plain_path(zoo, monkeypatch, caplog, script, notice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if script:
        monkeypatch.setattr(fusion, "CHECK", [sys.executable, "-S", "-c", script])
    if script and "sleep" in script:
        monkeypatch.setattr(fusion, "CHECK_SECONDS", 1)
    assert not plan_on(GPU, zoo.job(Model_dropout=0.0)).fused_attention
    assert notice in caplog.text


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("changes", [{"dropout": 0.1}, {"causal": True}, {"cross": True, "keys": 24}])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_check_passes_a_right_kernel(cudnn, uncompiled, packed, changes, dtype):
    stand_in = cudnn()
    fusion_check.check(dataclasses.replace(TRIAL, packed=packed, dtype=dtype, **changes))
    assert len(stand_in.calls) == (6 if "dropout" in changes else 2)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"ignores_mask": True}, "the output is"),
        ({"wrong_gradient": True}, "the query gradient is"),
        ({"masks": "frozen"}, "the same mask at every call"),
        ({"masks": "apart"}, "not the forward one"),
    ],
)
def test_the_check_catches_a_wrong_kernel(cudnn, uncompiled, fault, complaint):
    cudnn(**fault)
    with pytest.raises(Mismatch, match=complaint):
        fusion_check.check(dataclasses.replace(TRIAL, dropout=0.1))


def fused_session(settings, **more):
    session = jobs.session(settings, Hardware_precision="float16", **more)
    session.updater.loss_scale.scale.assign(64.0)
    session.adopt(dataclasses.replace(session.plan, shapes="few", fused_attention=True))
    return session


@pytest.mark.parametrize("pack", [True, False])
def test_a_fused_step_equals_the_plain_one_and_calls_only_what_was_checked(zoo, cudnn, pack):
    stand_in, figures = cudnn(), []
    settings = zoo.job("seq2seq", "bart", Model_attention_dropout=0.0, Data_pack=pack, Model_recompute=pack)
    for session in (jobs.session(settings), fused_session(settings)):
        ((_, arrays, _),) = session.calls([range(1, 2)])
        figures.append(session.step(with_flags(arrays)))
    for name in ("losses/loss", "grad_norm"):
        np.testing.assert_allclose(figures[1][name], figures[0][name], rtol=5e-3)
    checked = {
        (each.rows, each.heads, each.queries, each.keys, each.causal, each.packed)
        for each in fusion.trials(session.model.spec, session.feeder, "float16")
    }
    called = {
        (*used["intermediate_tensor_shape"]["dimensions"], used["mask_type"] == "CAUSAL", "Bias" in name)
        for name, used in stand_in.calls
    }
    assert called and called <= checked


def test_the_emitted_calls(zoo):
    session = fused_session(zoo.job())
    function, arguments = compiler.programs(session, session.feeder.feed(1))["gradients"]
    graph = function.get_concrete_function(*arguments).graph
    calls = [op for op in graph.get_operations() if op.type == "XlaCustomCallV2"]
    name = "__cudnn$fmhaScaleBiasSoftmaxDropout"
    assert [op.get_attr("call_target_name").decode() for op in calls] == [name] * 2 + [f"{name}Backward"] * 2
    forward, backward = calls[0], calls[-1]
    assert [each.ref() for each in backward.inputs[3:4] + backward.inputs[6:]] == [
        each.ref() for each in (forward.outputs[1], forward.outputs[0])
    ]
    seeds = [json.loads(op.get_attr("backend_config"))["cudnn_fmha_backend_config"]["seed"] for op in calls]
    assert seeds == seeds[::-1] and seeds[0] != seeds[1]  # a seed a layer, shared by its two passes
