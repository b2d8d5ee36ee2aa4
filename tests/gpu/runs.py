"""Runs a job on mock cards in a process of its own, and reads what the mock saw."""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.probe import STEP_BEGINS, STEP_ENDS, set_up_fork
from tests.mock_cuda import build
from tests.mock_cuda.counters import read_counts
from tests.support import jobs
from tests.support.forks import fork_server

SECONDS = 600
# Each shape takes seconds to compile, so there is one.
ON_CARDS = {"Hardware_xla": None, "Hardware_static_shapes": True, "Data_pack": False, "Training_steps": 4}
ON_CARDS |= {"Training_eval_every": 100}


def _run(folder, settings, mode, flags, variables):
    """Returns the exit code and the output. A fork saves the imports, if it would have the same flags."""
    own = build.environment(os.environ | variables)
    sets_cache = any(name.startswith("Hardware_compilation_cache") for name in settings)
    if "XLA_FLAGS" not in variables and not sets_cache:
        with fork_server(**own, TRAINER_CACHE=os.environ["TRAINER_CACHE"]) as forks:
            process = forks.start(folder, settings, None, variables | own, flags, set_up_fork, mode=mode)
            return process.wait(SECONDS), process.output
    finished = subprocess.run(
        [sys.executable, "-m", "tests.gpu.probe", *flags, *jobs.command(folder, settings, mode)[3:]],
        cwd=jobs.ROOT,
        env=os.environ | variables | own,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=SECONDS,
    )
    return finished.returncode, finished.stdout


class MockRun(jobs.Output):
    def __init__(self, folder, settings, mode="train", cards=1, code=0, flags=(), **variables):
        """`variables` go into the environment. The run must end with `code`, and the mock refuse nothing."""
        super().__init__(folder)
        with tempfile.TemporaryDirectory() as scratch:
            record = Path(scratch, "steps.jsonl")
            record.touch()
            variables = {"MOCK_CUDA_CARDS": str(cards), "MOCK_CUDA_MIB": "4000"} | variables
            variables |= {"MOCK_CUDA_LOGS": scratch, "PROBE_RECORD": str(record)}
            ending, self._printed = _run(folder, settings, mode, flags, variables)
            lines = self._printed.splitlines()
            self.log = "\n".join(line for line in lines if "/job:localhost/replica:0" not in line)
            assert ending == code, self.log
            assert "Traceback" not in self.log, self.log
            # Among the refusals are ranks that meet in different collectives.
            assert read_counts(scratch)["refusals"] == 0, self.log
            self.steps = [json.loads(line) for line in record.read_text().splitlines()]

    @property
    def status(self):
        return self.json("status.json")

    @property
    def last_step(self):
        """Its counts. By then every program has been compiled and has built its CUDA graphs."""
        return collections.Counter(self.steps[-1]["counts"])

    @property
    def host_ops(self):
        """The types of op that the training steps placed on the CPU."""
        within_steps = "".join(re.findall(f"{STEP_BEGINS}(.*?){STEP_ENDS}", self._printed, re.DOTALL))
        placed = re.findall(r"\((\w+)\): /job:localhost/replica:0/task:0/device:(\w+)", within_steps)
        assert "GPU" in {device for _, device in placed}
        return {op for op, device in placed if device == "CPU"}
