"""Whole models whose attention works in blocks, against the same models with all scores at once."""

from unittest import mock

import numpy as np
import pytest

from tests.layers.test_blockwise import use_small_blocks
from tests.models.test_every_layout import compute_gradients
from trainer.layers import operations

pytestmark = pytest.mark.slow


def watch_blocks(monkeypatch):
    use_small_blocks(monkeypatch)
    attend_in_blocks = mock.Mock(wraps=operations.attend_in_blocks)
    monkeypatch.setattr(operations, "attend_in_blocks", attend_in_blocks)
    return attend_in_blocks


def test_disentangled_attention_with_dropout_and_adapters(zoo, monkeypatch):
    lora = {"Model_lora_rank": 2, "Model_lora_dropout": 0.3}
    settings = zoo.job("pairs", "deberta-v3", shallow=True, Model_dropout=0.2, **lora)
    wanted = compute_gradients(settings)
    in_blocks = watch_blocks(monkeypatch)
    np.testing.assert_allclose(compute_gradients(settings), wanted, atol=1e-5, rtol=1e-4)
    assert in_blocks.called
