"""The start-up check's trials in the interpreter, with a norm kernel whose gradient is 2% too large."""

import json
import sys

from tests.kernels.interpreter import interpreted
from trainer.planning.kernels import trials


def spoil(launch, results):
    if (launch.kernel, launch.function) == ("norm", "backward"):
        return results | {"d_stream": 1.02 * results["d_stream"]}
    return results


if __name__ == "__main__":
    _, precision = sys.argv[1:]
    print(json.dumps(trials.failures(interpreted(spoil), precision, xla=False)))
