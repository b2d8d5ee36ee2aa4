"""The base class of users' callbacks. docs/python.md describes this interface."""

from dataclasses import dataclass
from typing import Any, Literal

Request = Literal["stop", "finish"]


@dataclass(frozen=True)
class RunInfo:
    id: str  # the same after every resume, wherever the folder has moved
    output_dir: str
    step: int  # 0, or the step that the run resumes after
    total_steps: int
    settings: dict[str, str]  # every gin parameter, as gin spells its value, with secrets masked
    lines: list[dict[str, Any]]  # of metrics.jsonl, up to `step`


class Callback:
    """Override any of the hooks. On several hosts they run on the chief alone."""

    _request: Request | None = None

    def on_start(self, run: RunInfo) -> None:
        """Before the first step that this process takes."""

    def on_log(self, line: dict[str, Any]) -> None:
        """With each line of metrics.jsonl."""

    def on_evaluation(self, step: int, scores: dict[str, Any]) -> None:
        """With the fields of eval.json."""

    def on_checkpoint(self, step: int, path: str) -> None:
        """Once the checkpoint is whole. Training waits for that if a callback has this hook."""

    def on_end(self, state: str, scores: dict[str, Any]) -> None:
        """`state` is "finished", "preempted" or "failed". A finished run gives its export's scores."""

    def stop(self) -> None:
        """Asks the run to save and raise `Interrupted`. The same call then resumes it."""
        self._request = "stop"

    def finish(self) -> None:
        """Asks the run to end early, and to export its model as if this were the last step."""
        self._request = "finish"


def pop_request(callback: Callback) -> Request | None:
    """Returns the callback's request and clears it, so that the same object can serve a resumed run."""
    request = callback._request
    callback._request = None
    return request
