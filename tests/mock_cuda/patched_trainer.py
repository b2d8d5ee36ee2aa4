"""`python -m trainer` with the patches, for a process that already has the mock's environment."""

import runpy

from tests.mock_cuda import patches

if __name__ == "__main__":
    patches.apply()
    runpy.run_module("trainer", run_name="__main__", alter_sys=True)
