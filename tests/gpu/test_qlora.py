"""XLA must not hoist or keep the dequantised copies of a 4-bit base, nor widen its vocabulary's table."""

import pytest

from benchmarks.qlora import cards

pytestmark = pytest.mark.gpu

MIB = 2**20
# In bfloat16 the largest matrix takes 112 MiB, and one layer's take 416. The table takes 256, as does the
# loss's centred copy of it, and a float32 copy would take 512.
MOST_WORKING_BYTES = {"training": 416 * MIB, "generation": 256 * MIB}


def test_training_and_generation_hold_few_dequantised_matrices():
    usages = cards.measure("shallow")
    for work, most in MOST_WORKING_BYTES.items():
        resident, peak, plan = usages[work]
        assert 112 * MIB < peak - resident < most, work
        assert peak <= plan, work
