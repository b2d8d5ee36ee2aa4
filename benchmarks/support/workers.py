"""Worker processes on this machine."""

import json
import os
import socket
import subprocess
from collections.abc import Sequence
from typing import Any


def _free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def run_workers(commands: Sequence[Sequence[str]], **environment: str) -> list[Any]:
    """Runs one command for each worker, the chief's first. Returns the JSON on each one's last line."""
    cluster = {"worker": [_free_address() for _ in commands]}
    processes = []
    for index, command in enumerate(commands):
        place = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        variables = os.environ | environment | {"TF_CONFIG": place}
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=variables))
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"Failed: {' '.join(commands[0])}")
    return [json.loads(output.splitlines()[-1]) for output in outputs]
