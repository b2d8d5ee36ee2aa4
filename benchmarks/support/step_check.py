"""A step is timed only once it has given the CPU's figures."""

import math

TOLERANCE = 0.03  # relative: half precision on a device against float32 on the CPU
MOST_OVERFLOWS = 16  # one changes nothing but the loss scale, so step 1 is simply tried again


def check_agreement(found: dict[str, float], expected: dict[str, float]) -> None:
    for name, value in expected.items():
        if not math.isclose(found[name], value, rel_tol=TOLERANCE):
            raise SystemExit(f"Step 1's {name} is {found[name]:.5g}, but the CPU's is {value:.5g}.")
