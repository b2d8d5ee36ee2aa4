"""The fault drill: python -m tests.support.drill --faults=50 --seed=1

Starts one tiny job again and again, each time with a fault, and takes a new folder whenever it ends.
The runs take the variants in turn. Each must end with the weights of its variant's unbroken run, to the last
bit, and with each step logged once.
"""

import argparse
import collections
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests import conftest  # noqa: F401  (conftest keeps every look-up of an outside host off)
from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs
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


class Variant(NamedTuple):
    settings: dict
    workers: int = 1
    shares_disk: bool = True  # A bucket is shared in any case.


FOUR_BIT = {"Model_quantization": "nf4", "Model_lora_rank": 2}
# A worker whose peer is killed before they have met waits out the timeout.
SHARDED = {"Hardware_sharding": "full", "Hardware_cpu_replicas": 1, "Hardware_peer_timeout_seconds": 45}
# Their number is odd, so that each comes both on a disk and in a bucket.
VARIANTS = {
    "plain": Variant({}),
    "sharded": Variant(SHARDED, workers=2),
    "4-bit": Variant(FOUR_BIT),
    "sharded, no shared disk": Variant(SHARDED, workers=2, shares_disk=False),
    "sharded 4-bit": Variant(SHARDED | FOUR_BIT | {"Hardware_cpu_replicas": 2}),
}


def assert_struck(processes, victim, kind):
    """Another worker may end as the victim does, or ask to be restarted, or have finished already."""
    code, text = ENDINGS.get(kind, (-signal.SIGKILL, ""))
    # All workers learn of a failed save. The first to report it may interrupt the others.
    reporter = next((process for process in processes if process.code == code), processes[victim])
    reporter.assert_ends(code, text)
    for process in processes:
        process.assert_ends(process.code if process.code in (code, 0) else 75)


class Drill:
    def __init__(self, forks, gcs, folder, settings, seed):
        self.forks, self.gcs, self.folder, self.settings = forks, gcs, folder, settings
        self.random, self.counts, self.runs = random.Random(seed), collections.Counter(), 0
        self.counts_by_variant = collections.Counter()
        self.unbroken, self.seconds = {}, {}  # by variant
        self.variant = "plain"

    def run(self, faults, variants):
        """Only faults that struck are counted. The rarest kinds go next."""
        while (left := faults - self.counts.total()) > 0:
            # Every other run is on a local disk.
            allowed = [kind for kind in KINDS if self.runs % 2 == 0 or kind not in BUCKET_FAULTS]
            rarest = sorted(allowed, key=lambda kind: (self.counts[kind], self.random.random()))
            self.one_run(rarest[: min(left, FAULTS_A_RUN)], variants[self.runs % len(variants)])

    def start(self, folder, trap=None, victim=0):
        """Starts the variant's workers, the chief first."""
        settings, workers, shares_disk = VARIANTS[self.variant]
        ports = free_ports(workers)
        others_folder = folder if shares_disk or storage.is_remote(str(folder)) else self.folder / "elsewhere"
        return [
            self.forks.start(
                others_folder if index else folder,
                self.settings | settings,
                trap if index == victim else None,
                tf_config(ports, index) if workers > 1 else None,
            )
            for index in range(workers)
        ]

    def run_unbroken(self):
        output, started = jobs.Output(self.folder / f"unbroken-{len(self.unbroken)}"), time.monotonic()
        for process in self.start(output.folder):
            process.assert_ends(0)
        self.unbroken[self.variant], self.seconds[self.variant] = output, time.monotonic() - started

    def one_run(self, kinds, variant="plain"):
        self.runs += 1
        self.variant, before = variant, self.counts.total()
        if variant not in self.unbroken:
            self.run_unbroken()
        in_bucket = [kind for kind in kinds if kind in BUCKET_FAULTS]
        output = jobs.Output(f"{self.gcs.url if in_bucket else self.folder}/run-{self.runs}")
        print(f"{before} faults so far. {output.folder}, {variant}: {', '.join(kinds)}", flush=True)
        # Little is left to break after a kill that may come at the end, and damage needs a checkpoint.
        last = ("kill at any time", "kill in the export")
        order = sorted(kinds, key=lambda kind: (kind in DAMAGE, last.index(kind) if kind in last else -1))
        for kind in order:
            if kind not in (*BUCKET_FAULTS, *DAMAGE):
                self.attempt(output, in_bucket, kind)
        damaged = [self.damage(output, kind) for kind in order if kind in DAMAGE]
        for process in self.attempt(output, in_bucket):
            process.assert_ends(0, f"step-{damaged[0]} is damaged" if any(damaged) else "")
        assert_unbroken(output.folder, self.unbroken[variant])
        # That leaves out the keys' biases, which differ between layouts. Here the layout stays the same.
        np.testing.assert_equal(output.weights, self.unbroken[variant].weights)
        self.counts_by_variant[variant] += self.counts.total() - before

    def trap(self, kind, output):
        choose, done = self.random, max(output.checkpoints().steps(), default=0)
        step = choose.randint(done + 1, done + 4)
        operations = REMOTE_OPERATIONS if storage.is_remote(output.folder) else LOCAL_OPERATIONS
        places = {"step": step} | {place: choose.randint(1, most) for place, most in operations.items()}
        if kind == "full disk":
            place = choose.choice(list(places))
            return Trap(place, places[place], choose.choice([0, 1000, 10_000]))
        return {
            "kill at any time": Trap("start", choose.uniform(0, self.seconds[self.variant]), "SIGKILL"),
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
        # Only the chief exports.
        victim = (
            0 if trap and trap.place == "export" else self.random.randrange(VARIANTS[self.variant].workers)
        )
        started = time.monotonic()
        processes = self.start(output.folder, trap, victim)
        for process in processes:
            process.wait()
        self.gcs.inject = lambda _: None
        for rider in riders:
            if any(self.gcs.fault_counts[answer] for answer in BUCKET_FAULTS[rider]):
                in_bucket.remove(rider)
                self.counts[rider] += 1
        if processes[victim].code and SPRUNG in processes[victim].output:
            assert_struck(processes, victim, kind)
            self.counts[kind] += 1
        else:  # The job ended before the fault could harm it.
            for process in processes:
                process.assert_ends(0)
            if kind == "kill at any time" and "already finished" not in processes[0].output:
                # The unbroken run may have been much slower, and a kill that comes too late wastes a run.
                self.seconds[self.variant] = time.monotonic() - started
        return processes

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
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=list(VARIANTS))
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
        drill.run(arguments.faults, arguments.variants)
    print(*(f"{drill.counts[kind]:4}  {kind}" for kind in KINDS), sep="\n")
    print(*(f"{count:4}  in {name} runs" for name, count in drill.counts_by_variant.items()), sep="\n")
    print(
        f"{drill.counts.total()} faults in {drill.runs} runs, which all ended as the unbroken one did, "
        f"in {time.monotonic() - started:.0f} s."
    )


if __name__ == "__main__":
    main()
