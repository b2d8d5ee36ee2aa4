"""Runs a job on mock cards in a process of its own, and reads what the mock saw."""

import collections
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.gpu.probe import STEP_BEGINS, STEP_ENDS
from tests.mock_cuda import build
from tests.mock_cuda.counters import read_counts
from tests.support import jobs

SECONDS = 600
# Each shape takes seconds to compile, so there is one.
ON_CARDS = {"Hardware_xla": None, "Hardware_static_shapes": True, "Data_pack": False, "Training_steps": 4}
ON_CARDS |= {"Training_eval_every": 100}


class MockRun(jobs.Output):
    def __init__(self, folder, settings, mode="train", cards=1, code=0, flags=(), **variables):
        """`variables` go into the environment. The run must end with `code`, and the mock refuse nothing."""
        super().__init__(folder)
        command = [sys.executable, "-m", "tests.gpu.probe", *flags, *jobs.command(folder, settings, mode)[3:]]
        with tempfile.TemporaryDirectory() as scratch:
            record = Path(scratch, "steps.jsonl")
            record.touch()
            environment = os.environ | {"MOCK_CUDA_CARDS": str(cards), "MOCK_CUDA_MIB": "4000"} | variables
            environment |= {"MOCK_CUDA_LOGS": scratch, "PROBE_RECORD": str(record)}
            finished = subprocess.run(
                command,
                cwd=jobs.ROOT,
                env=environment | build.environment(environment),
                capture_output=True,
                text=True,
                timeout=SECONDS,
            )
            self._printed = finished.stdout
            lines = (finished.stdout + finished.stderr).splitlines()
            self.log = "\n".join(line for line in lines if "/job:localhost/replica:0" not in line)
            assert finished.returncode == code, self.log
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
