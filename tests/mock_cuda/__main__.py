"""`python -m tests.mock_cuda FLAGS` is `python -m trainer FLAGS` on mock cards."""

import os
import sys

from tests.mock_cuda import build


def main() -> None:
    try:
        variables = build.environment()
    except build.BuildError as error:
        sys.exit(f"Error: {error}")
    if logs := os.environ.get("MOCK_CUDA_LOGS"):
        os.makedirs(logs, exist_ok=True)
    # The loader reads LD_LIBRARY_PATH only when a program starts. An exec keeps the process id, so
    # signals reach the trainer and its exit code is the caller's to see.
    command = [sys.executable, "-m", "tests.mock_cuda.patched_trainer", *sys.argv[1:]]
    os.execve(sys.executable, command, os.environ | variables)


if __name__ == "__main__":
    main()
