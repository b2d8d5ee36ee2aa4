"""The files through which a run can be watched: metrics.jsonl, status.json and TensorBoard's events."""

import contextlib
import json
import math
import os
import struct
import time
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from trainer import storage
from trainer.storage.output_names import METRICS, OWN_EVENTS, STATUS, TENSORBOARD

FORMAT = 1
STATUS_SECONDS = 1.0


def _replace_non_finite(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_constant=lambda _: None)


def json_line(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, with null for NaN. It is ASCII, so no Unicode line separator can split a line."""
    return json.dumps(_replace_non_finite(value), indent=indent) + "\n"


def write_text(path: Path, text: str) -> None:
    storage.write_bytes(str(path), text.encode(errors="replace"))


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}


def read_lines(path: Path) -> list[dict[str, Any]]:
    return parse_lines(path.read_bytes()) if path.exists() else []


def parse_lines(data: bytes) -> list[dict[str, Any]]:
    lines = []
    for line in data.splitlines():
        with contextlib.suppress(ValueError):  # A kill or a full disk may have cut the line short.
            lines.append(json.loads(line))
    return lines


def _truncate_events(path: Path, last: int) -> None:
    """Truncates an event file at its first event that is incomplete or is past step `last`."""
    data = path.read_bytes()
    kept = 0
    with contextlib.suppress(struct.error, DecodeError):
        # A record is a length of 8 bytes, its checksum of 4, the event, and its checksum of 4.
        while (end := kept + 16 + struct.unpack_from("<Q", data, kept)[0]) <= len(data):
            if event_pb2.Event.FromString(data[kept + 12 : end - 4]).step > last:
                break
            kept = end
    if kept < len(data):
        os.truncate(path, kept)


class Status:
    """Writes status.json. Workers other than the chief have no folder, and write nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._written_at = -math.inf
        self.fields: dict[str, Any] = {"format": FORMAT, "state": "running", "step": 0}
        self.fields |= dict.fromkeys(
            ("error", "resumed_from", "strategy", "replicas", "precision", "packed", "recompute")
        )

    def update(self, **fields: Any) -> None:
        self.fields |= fields
        self._written_at = time.monotonic()
        if self.folder:
            write_text(self.folder / STATUS, json_line(self.fields, indent=2))

    def advance(self, step: int) -> None:
        """Writes at most once a second, since the devices wait while a file is synced to the disk."""
        self.fields["step"] = step
        if time.monotonic() - self._written_at >= STATUS_SECONDS:
            self.update()

    def end(self, state: str, error: str) -> None:
        """Writes the final state. On a full disk it overwrites the old file, whose block has spare room."""
        try:
            self.update(state=state, error=error)
        except OSError:
            assert self.folder
            text = json_line(self.fields, indent=2).encode()
            with (self.folder / STATUS).open("r+b") as file:
                # Spaces go first: if they do not fit, the old status is still valid JSON.
                file.seek(0, os.SEEK_END)
                file.write(b" " * len(text))
                file.seek(0)
                file.write(text)
                file.truncate()


class MetricsWriter:
    """Writes metrics.jsonl and TensorBoard events. A resumed run drops what was logged after `start`."""

    def __init__(self, folder: Path | None, start: int) -> None:
        self.folder = folder
        if folder is None:
            return
        self.metrics = folder / METRICS
        write_text(self.metrics, "".join(json_line(line) for line in self.lines() if line["step"] <= start))
        (folder / TENSORBOARD).mkdir(exist_ok=True)
        for earlier in (folder / TENSORBOARD).iterdir():
            if OWN_EVENTS.fullmatch(earlier.name):
                _truncate_events(earlier, start)
        self.events = folder / TENSORBOARD / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        # Tells a TensorBoard that has already read the later steps to drop them.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._write_events(
            event_pb2.Event(file_version="brain.Event:2"),
            event_pb2.Event(step=start + 1, session_log=restart),
        )

    def lines(self) -> list[dict[str, Any]]:
        return read_lines(self.metrics) if self.folder else []

    def _write_events(self, *events: event_pb2.Event) -> None:
        with storage.annotate_disk_errors(str(self.events)), self.events.open("ab") as file:
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    def write(self, line: dict[str, Any]) -> None:
        if self.folder is None:
            return
        with storage.annotate_disk_errors(str(self.metrics)), self.metrics.open("a") as file:
            file.write(json_line(line))
        values = [
            summary_pb2.Summary.Value(tag=name, simple_value=value)
            for name, value in _replace_non_finite(line).items()
            if value is not None and name != "step"
        ]
        self._write_events(event_pb2.Event(step=line["step"], summary=summary_pb2.Summary(value=values)))
