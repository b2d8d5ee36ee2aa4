"""Our safetensors writer against the library's, and its rounding against PyTorch's."""

import numpy as np
import pytest
import safetensors.torch
import torch

from trainer.errors import UserError
from trainer.hub.files import shards
from trainer.hub.files.shards import PendingTensor


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_file_has_the_bytes_that_safetensors_writes(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(shards, "_CHUNK_VALUES", 16)
    table = np.random.default_rng(0).standard_normal((9, 7), np.float32)
    values = {
        "table": table,
        "transposed": table.T,
        "échelle": np.array(2.5, np.float32),
        "empty": table[:0],
        "edges": np.array([65519, -0.0, 1e-7, 1 + 2**-8, 1 + 3 * 2**-8, -np.inf], np.float32),
    }
    tensors = {name: PendingTensor.of(value) for name, value in values.items()}
    tensors["table"] = PendingTensor(table.shape, lambda: [table[:0], table[0], table[1:]])
    shards.write_file(tmp_path / "ours", tensors, dtype)
    rounded = {name: torch.tensor(value.copy()).to(getattr(torch, dtype)) for name, value in values.items()}
    assert (tmp_path / "ours").read_bytes() == safetensors.torch.save(rounded, {"format": "pt"})


@pytest.mark.parametrize(("dtype", "value"), [("float16", -65520), ("bfloat16", 3.4e38)])
def test_no_value_is_rounded_to_infinity(tmp_path, dtype, value):
    tensors = {"bias": PendingTensor.of(np.array([1, value], np.float32))}
    with pytest.raises(UserError, match=f"bias has the value .* and {dtype} ends at .* Set Export.dtype"):
        shards.write_file(tmp_path / "ours", tensors, dtype)
