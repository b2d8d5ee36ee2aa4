"""One worker of the benchmark. It runs a job, and prints what each phase took as JSON."""

import contextlib
import ctypes
import gc
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import trainer
from benchmarks.support.sessions import bindings
from trainer.hub.weights import StartingWeights
from trainer.jobs.session import Session
from trainer.parallel import full_tensors, store
from trainer.planning.host_memory import host_bytes
from trainer.training import trainer as training
from trainer.training.loop import TrainerState


def _read_counter(file: str, name: str) -> int:
    (number,) = re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    return int(number)


@contextlib.contextmanager
def measuring(phase: str, figures: dict[str, Any]) -> Iterator[None]:
    # Memory that was freed earlier would otherwise be used again unseen.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = 1024 * _read_counter("status", "VmRSS")
    read_before = _read_counter("io", "rchar")
    yield
    peak = 1024 * _read_counter("status", "VmHWM")
    figures[phase] = {
        "peak": peak,
        "added": peak - before,
        "read": _read_counter("io", "rchar") - read_before,
    }


def describe_sizes(session: Session) -> dict[str, int]:
    buffers = session.train_state.buffers()
    copies = [copy for buffer in buffers for copy in session.store.copies_of(buffer.variable)]
    return {
        "share": sum(copy.shape.num_elements() * copy.dtype.size for copy in copies),
        "largest_tensor": 4 * max(parameter.size for parameter in session.model.parameters.values()),
        "host_bytes": host_bytes(session.planner, session.plan.sharding),
    }


def run(settings: dict[str, Any]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    save_checkpoint = training.Trainer.save_checkpoint
    snapshot = store.snapshot

    def save_to_the_end(self: training.Trainer, session: Session, state: TrainerState) -> None:
        figures["sizes"] = describe_sizes(session)
        with measuring("saving", figures):
            save_checkpoint(self, session, state)
            self.store.wait()

    @contextlib.contextmanager
    def exporting(parameters: store.ParameterStore) -> Iterator[full_tensors.FullTensor]:
        with measuring("exporting", figures), full_tensors.full_tensors(parameters) as full_tensor:
            yield full_tensor

    replacements = [
        (StartingWeights, "load", measuring("loading", figures)(StartingWeights.load)),
        (training.Trainer, "save_checkpoint", save_to_the_end),
        (training, "resume_from_checkpoint", measuring("resuming", figures)(training.resume_from_checkpoint)),
        (training, "full_tensors", exporting),
        # A snapshot of a CPU's variable shares its buffer. That of a GPU's is a copy, so these are too.
        *(
            (module, "snapshot", lambda variable: snapshot(variable).copy())
            for module in (store, full_tensors)
        ),
    ]
    with contextlib.ExitStack() as patches:
        for replacement in replacements:
            patches.enter_context(mock.patch.object(*replacement))
        trainer.run(trainer.load_config([], bindings(settings)))
    return figures


if __name__ == "__main__":
    print(json.dumps(run(json.loads(sys.argv[1]))))
