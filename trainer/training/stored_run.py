"""The run that an output folder holds, as every worker must know it."""

import uuid
from typing import Any

from trainer import storage
from trainer.checkpoints.store import CheckpointStore
from trainer.config import Config
from trainer.jobs import COMMITS, JOB_FILE
from trainer.jobs.record import RunRecord, new_schema, refuse_newer_format
from trainer.migrations import runs as run_migration
from trainer.monitoring.metrics_writer import read_json
from trainer.outputs.workspace import Workspace


def _checkpoints(space: Workspace) -> CheckpointStore:
    return CheckpointStore(space.path("checkpoints"), space.config.checkpoints.keep)


def read(space: Workspace) -> tuple[dict[str, Any], dict[str, str]]:
    """On every worker: the record of the run that the folder holds, if any, and its hub commits."""
    stored: dict[str, Any] = {}
    job_file: dict[str, Any] = {}
    with space.together():
        if space.local:  # Only the chief is sure to see the folder.
            folder = space.config.required("Run.output_dir")
            job_file = read_json(space.local / JOB_FILE)
            refuse_newer_format(job_file, folder)
            # A finished run's checkpoints may have been deleted.
            has_model = storage.exists(space.path("model/config.json"))
            stored = _checkpoints(space).newest_record() or (job_file if has_model else {})
            refuse_newer_format(stored, folder)
            if run_migration.is_outdated(stored):
                stored = run_migration.with_folder_facts(stored, space.local)
    commits = (stored or job_file).get(COMMITS, {})
    return space.runtime.broadcast_json([stored, commits])


def record_to_go_on_with(space: Workspace, stored: dict[str, Any], config: Config) -> RunRecord:
    if not stored:
        return RunRecord(uuid.uuid4().hex, schema=new_schema())
    if not run_migration.is_outdated(stored):
        return RunRecord.from_json(stored)
    upgraded = run_migration.upgrade(stored, config)
    if space.local:
        run_migration.write_upgrade(upgraded, stored, _checkpoints(space), space.local)
    return upgraded.record
