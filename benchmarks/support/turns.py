"""Lets several libraries take turns, each in its own process, so that the machine's drift hits all alike."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from benchmarks.support.product import POOLED, spread

OURS = "trainer"
_PREFIX = "turn: "


class Turn(NamedTuple):
    seconds: float
    result: Any


def wait_for_turn() -> None:
    """In a library's process. It ends the process once there are no more turns."""
    if not sys.stdin.readline():
        os._exit(0)  # A training run would save its checkpoint first.


def report_turn(turn: Turn) -> None:
    print(_PREFIX + json.dumps(turn), flush=True)


def serve_turns(work: Callable[[], Any]) -> None:
    while True:
        wait_for_turn()
        started = time.perf_counter()
        result = work()
        report_turn(Turn(time.perf_counter() - started, result))


def _give_turn(process: subprocess.Popen[str]) -> Turn:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(_PREFIX):
            return Turn(*json.loads(line.removeprefix(_PREFIX)))
    raise SystemExit(f"Failed: {process.args!r}")


def take_turns(modules: Mapping[str, list[str]], rounds: int) -> dict[str, list[Turn]]:
    """Runs `python -m` with each library's arguments. An extra first round warms them up, and is returned."""
    turns: dict[str, list[Turn]] = {name: [] for name in modules}
    with contextlib.ExitStack() as stack:
        processes = {}
        for name, arguments in modules.items():
            environment = os.environ | ({} if name == OURS else POOLED)
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started = subprocess.Popen([sys.executable, "-m", *arguments], env=environment, **pipes)
            processes[name] = stack.enter_context(started)
            turns[name].append(_give_turn(started))
        for _ in range(rounds):
            for name, process in processes.items():
                turns[name].append(_give_turn(process))
    return turns


def summarise(turns: Mapping[str, list[Turn]], name: str) -> str:
    """A library's seconds, and for a peer the trainer's relative speed in each round."""
    first, *seconds = (turn.seconds for turn in turns[name])
    text = f"{name:13} {spread(seconds)} s, first turn {first:.1f} s"
    if name == OURS:
        return text
    ratios = [theirs / ours.seconds for theirs, ours in zip(seconds, turns[OURS][1:], strict=True)]
    return f"{text}; our speed {spread(ratios)}x"
