"""Whole models whose attention works in blocks, against the same models with all scores at once."""

import numpy as np
import pytest

from tests.models.test_every_layout import compute_gradients
from tests.support.attention_blocks import watch_blocks

pytestmark = pytest.mark.slow


def test_disentangled_attention_with_dropout_and_adapters(zoo, monkeypatch):
    lora = {"Model_lora_rank": 2, "Model_lora_dropout": 0.3}
    settings = zoo.job("pairs", "deberta-v3", shallow=True, Model_dropout=0.2, **lora)
    wanted = compute_gradients(settings)
    in_blocks = watch_blocks(monkeypatch)
    np.testing.assert_allclose(compute_gradients(settings), wanted, atol=1e-5, rtol=1e-4)
    assert in_blocks.called
