"""The families with windows, caps and distances: no layout changes their gradients, with dropout on."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import jobs, layouts
from tests.support import zoo as tiny
from trainer import UserError
from trainer.layers.attention.disentangled import row_of_distance
from trainer.layers.spec import DisentangledSpec

CASES = [
    *((family, "pairs") for family in tiny.ENCODERS),
    *((family, "causal_lm") for family in tiny.DECODERS if family not in ("qwen3.5", "mixtral")),
    ("mt5", "seq2seq"),
    ("mt5", "classification"),
    ("deberta-unshared", "masked_lm"),
]
# LoRA meets each kind of projection in these: fused, of positions, gated and across two stacks.
ADAPTED = [
    *(("modernbert", "pairs"), ("deberta-v3", "pairs"), ("deberta-unshared", "masked_lm")),
    *(("gemma3", "causal_lm"), ("mt5", "seq2seq")),
]


def compute_gradients(settings, **layout):
    """Of the first step, with the loss last."""
    session = jobs.session(settings, **layout)
    session.optimizer.loss_scale.scale.assign(1.0)
    jobs.draw_adapters(session)
    sums = [
        jobs.gradients(session, each) for each in jobs.micro_batches(session, session.loader.load_batch(1))
    ]
    flat = [tf.concat([tf.reshape(each, [-1]) for each in tf.nest.flatten(found)], 0) for found in sums]
    return tf.add_n(flat).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "is_adapted"),
    [*((*case, False) for case in CASES), *((*case, True) for case in ADAPTED)],
)
def test_packing_micro_batches_and_recomputation(zoo, family, task, is_adapted):
    lora = {"Model_lora_rank": 2, "Model_lora_dropout": 0.3} if is_adapted else {}
    settings = zoo.job(task, family, Model_dropout=0.2, **lora)
    wanted = compute_gradients(settings, Data_pack=False)
    ours = compute_gradients(settings, Training_micro_batch_size=2, Model_recompute=True)
    np.testing.assert_allclose(ours, wanted, atol=1e-5, rtol=1e-4)


def test_lora_dropout_is_off_unless_asked_for(zoo):
    settings = zoo.job("causal_lm", "llama", shallow=True, Model_lora_rank=2)
    usual = compute_gradients(settings)
    np.testing.assert_array_equal(compute_gradients(settings, Model_lora_dropout=0.0), usual)
    assert np.abs(compute_gradients(settings, Model_lora_dropout=0.5) - usual).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("family", "task"), CASES)
def test_half_precision_is_close_to_float32(zoo, family, task):
    settings = zoo.job(task, family)
    wanted = compute_gradients(settings)
    for precision, rounding in (("float16", 2**-10), ("bfloat16", 2**-7)):
        if "gemma" in family and precision == "float16":
            with pytest.raises(UserError, match='overflow float16.*precision="bfloat16"'):
                compute_gradients(settings, Hardware_precision=precision)
            continue
        ours = compute_gradients(settings, Hardware_precision=precision)
        assert ours[-1] == pytest.approx(wanted[-1], rel=5 * rounding)
        assert 0 < np.linalg.norm(ours - wanted) < 10 * rounding * np.linalg.norm(wanted)


@pytest.mark.parametrize(("span", "reach"), [(256, 512), (8, 12), (128, 1024), (12, None)])
def test_distances_fall_in_transformers_buckets(span, reach):
    import torch
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    flags = dict.fromkeys(["normed", "for_queries", "for_keys", "own_projections"], True)
    rows = row_of_distance(DisentangledSpec(span=span, max_distance=reach, dropout=0.0, **flags))
    distances = torch.arange(-3000, 3001)
    buckets = make_log_bucket_position(distances, span, reach) if reach else distances
    furthest = len(rows) // 2
    ours = rows[distances.clamp(-furthest, furthest) + furthest]
    np.testing.assert_array_equal(ours, (buckets.long() + span).clamp(0, 2 * span - 1))


@pytest.mark.slow
def test_keys_and_values_that_layers_share_cross_sharding(plain, tmp_path):
    layout = {"Hardware_cpu_replicas": 2, "Hardware_sharding": "full"}
    layouts.assert_same_with(layout, *plain("causal_lm", "gemma4", Training_steps=3), tmp_path)
