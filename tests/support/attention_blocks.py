"""Makes a tiny model's rows count as long, so that attention works through them in blocks."""

from unittest import mock

from trainer.layers import operations
from trainer.layers.attention import blockwise


def use_small_blocks(monkeypatch):
    monkeypatch.setattr(blockwise, "LONGEST_SHORT_ROW", 4)
    monkeypatch.setattr(blockwise, "BLOCK_QUERIES", 8)


def watch_blocks(monkeypatch):
    use_small_blocks(monkeypatch)
    attend_in_blocks = mock.Mock(wraps=operations.attend_in_blocks)
    monkeypatch.setattr(operations, "attend_in_blocks", attend_in_blocks)
    return attend_in_blocks
