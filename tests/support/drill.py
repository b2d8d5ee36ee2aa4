"""The fault drill: python -m tests.support.drill --faults=50 --seed=1

Starts one tiny job again and again, each time with a fault, and takes a new folder whenever it ends.
Every run must end with the unbroken run's weights, to the last bit, and with each step logged once.
"""

import argparse
import collections
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from tests import conftest  # noqa: F401  (conftest keeps every look-up of an outside host off)
from tests.support import jobs  # noqa: F401  (conftest keeps every look-up of an outside host off)
from tests.support.forks import fork_server
from tests.support.gcs import emulated_gcs
from tests.support.traps import SPRUNG, Trap
from tests.support.unbroken import STEPS, assert_unbroken, job
from tests.support.zoo import Zoo
from trainer import storage
from trainer.storage.gcs import transfer

KILLS = ("kill at any time", "kill after a step", "kill in a save", "kill in the export")
DAMAGE = ("cut checkpoint", "flipped bit")
BUCKET_FAULTS = {"429": [429], "503": [503], "cut stream": ["cut_request", "cut_reply"]}
KINDS = (*KILLS, "SIGTERM", "full disk", *DAMAGE, *BUCKET_FAULTS)
ENDINGS = {"SIGTERM": (75, "Stopped and saved"), "full disk": (1, "File too large")}
FAULTS_A_RUN = 5
# About as many file operations and requests as there are in one save, and from the export on.
LOCAL_OPERATIONS, REMOTE_OPERATIONS = {"save": 36, "export": 50}, {"save": 60, "export": 130}


class Drill:
    def __init__(self, forks, gcs, folder, settings, seed):
        self.forks, self.gcs, self.folder, self.settings = forks, gcs, folder, settings
        self.random, self.counts, self.runs = random.Random(seed), collections.Counter(), 0
        self.unbroken = jobs.Output(folder / "unbroken")
        process, started = forks.start(self.unbroken.folder, settings), time.monotonic()
        process.assert_ends(0)
        self.seconds = time.monotonic() - started

    def run(self, faults, kinds=KINDS):
        """Only faults that struck are counted. The rarest kinds go next."""
        while (left := faults - self.counts.total()) > 0:
            # Every other run is on a local disk.
            allowed = [kind for kind in kinds if self.runs % 2 == 0 or kind not in BUCKET_FAULTS]
            rarest = sorted(allowed or kinds, key=lambda kind: (self.counts[kind], self.random.random()))
            self.one_run(rarest[: min(left, FAULTS_A_RUN)])

    def one_run(self, kinds):
        self.runs += 1
        in_bucket = [kind for kind in kinds if kind in BUCKET_FAULTS]
        output = jobs.Output(f"{self.gcs.url if in_bucket else self.folder}/run-{self.runs}")
        print(f"{output.folder}: {', '.join(kinds)}", flush=True)
        # Little is left to break after the export, and damage needs a checkpoint.
        order = sorted(kinds, key=lambda kind: (kind in DAMAGE, kind == "kill in the export"))
        for kind in order:
            if kind not in (*BUCKET_FAULTS, *DAMAGE):
                self.attempt(output, in_bucket, kind)
        damaged = [self.damage(output, kind) for kind in order if kind in DAMAGE]
        process = self.attempt(output, in_bucket)
        process.assert_ends(0, f"step-{damaged[0]} is damaged" if any(damaged) else "")
        assert_unbroken(output.folder, self.unbroken)

    def trap(self, kind, output):
        choose, done = self.random, max(output.checkpoints().steps(), default=0)
        step = choose.randint(done + 1, done + 4)
        operations = REMOTE_OPERATIONS if storage.is_remote(output.folder) else LOCAL_OPERATIONS
        places = {"step": step} | {place: choose.randint(1, most) for place, most in operations.items()}
        if kind == "full disk":
            place = choose.choice(list(places))
            return Trap(place, places[place], choose.choice([0, 1000, 10_000]))
        return {
            "kill at any time": Trap("start", choose.uniform(0, self.seconds), "SIGKILL"),
            "kill after a step": Trap("step", step, "SIGKILL"),
            "kill in a save": Trap("save", places["save"], "SIGKILL"),
            "kill in the export": Trap("export", places["export"], "SIGKILL"),
            "SIGTERM": Trap("step", min(step, STEPS - 1), "SIGTERM"),
        }[kind]

    def attempt(self, output, in_bucket, kind=None):
        """Starts the job with one fault of its own, and with one of the bucket's if any is left."""
        trap, chance = kind and self.trap(kind, output), random.Random(self.random.random())
        riders = in_bucket[: 1 if kind else None]
        answers = [answer for rider in riders for answer in BUCKET_FAULTS[rider]]
        self.gcs.fault_counts.clear()
        self.gcs.inject = lambda _: chance.choice(answers) if answers and chance.random() < 0.1 else None
        process = self.forks.start(output.folder, self.settings, trap)
        process.wait()
        self.gcs.inject = lambda _: None
        for rider in riders:
            if any(self.gcs.fault_counts[answer] for answer in BUCKET_FAULTS[rider]):
                in_bucket.remove(rider)
                self.counts[rider] += 1
        if process.code and SPRUNG in process.output:
            process.assert_ends(*ENDINGS.get(kind, [-signal.SIGKILL]))
            self.counts[kind] += 1
        else:  # The job ended before the fault could harm it.
            process.assert_ends(0)
        return process

    def damage(self, output, kind):
        """Spoils a file of the newest checkpoint. Returns its step, unless the run has no use for one."""
        if not output.checkpoints().steps():
            self.attempt(output, [], "SIGTERM")
        if output.json("status.json")["state"] == "finished":
            return None
        step = output.checkpoints().steps()[0]
        path = self.random.choice(storage.glob(output.path(f"checkpoints/step-{step}/*")))
        data = bytearray(storage.read_bytes(path))
        place = self.random.randrange(len(data) or 1)
        if kind == "cut checkpoint" or not data:
            del data[place:]
        else:
            data[place] ^= 1
        storage.write_bytes(path, bytes(data))
        self.counts[kind] += 1
        return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments, started = parser.parse_args(), time.monotonic()
    transfer.WRITE_GAP_SECONDS = 0.05
    with (
        tempfile.TemporaryDirectory() as name,
        emulated_gcs(lease_seconds=0.6) as gcs,
        fork_server() as forks,
    ):
        os.environ["TRAINER_CACHE"] = f"{name}/cache"
        settings = job(Zoo(Path(name)))
        drill = Drill(forks, gcs, Path(name), settings, arguments.seed)
        drill.run(arguments.faults)
    print(*(f"{drill.counts[kind]:4}  {kind}" for kind in KINDS), sep="\n")
    print(
        f"{drill.counts.total()} faults in {drill.runs} runs, which all ended as the unbroken one did, "
        f"in {time.monotonic() - started:.0f} s."
    )


if __name__ == "__main__":
    main()
