"""A prepared case's settings, examples and expected figures, as both sides read them."""

import json
import lzma
from pathlib import Path
from typing import Any

JOB_FILE = "job.json.xz"


def write_job(folder: Path, job: dict[str, Any]) -> None:
    (folder / JOB_FILE).write_bytes(lzma.compress(json.dumps(job).encode()))


def read_job(folder: Path) -> dict[str, Any]:
    return json.loads(lzma.decompress((folder / JOB_FILE).read_bytes()))
