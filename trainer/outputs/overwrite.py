"""Run.overwrite: removes what an earlier training run wrote, and nothing else."""

import contextlib
import os
from collections.abc import Sequence

from trainer import storage
from trainer.checkpoints.step_folders import StepFolders
from trainer.errors import UserError
from trainer.hub.commits import list_models
from trainer.outputs import edits
from trainer.outputs.manifest import replaced_by
from trainer.outputs.workspace import Workspace
from trainer.storage import output_names as names


def _resolve(path: str) -> str:
    resolved = path if storage.is_remote(path) else os.path.realpath(os.path.expanduser(path))
    return resolved.rstrip("/") + "/"


def _refuse_own_input(space: Workspace, reward_models: Sequence[str]) -> None:
    values = space.config.parameters()
    inputs = [(values[parameter], parameter) for parameter, _ in list_models(space.config, "train")]
    exports = [_resolve(space.path(name)) for name in (names.MODEL, names.ADAPTER)]
    for model, parameter in [*inputs, *((name, "GRPO.rewards") for name in reward_models)]:
        if _resolve(model) in exports:
            raise UserError(
                f"Run.overwrite would remove {model}, which {parameter} names. Choose another Run.output_dir."
            )


def _remove_export(space: Workspace, name: str) -> None:
    """A file that the user has edited is backed up first."""
    assert space.manifest
    folder = space.path(name)
    written = space.manifest.files_of(name)
    replaced = space.manifest.files_of(replaced_by(name))
    present = [file for file in storage.list_files(folder) if file in written | replaced]
    found = {file: storage.checksum(storage.join(folder, file)) for file in present}
    changed = [file for file in present if found[file] not in (written.get(file), replaced.get(file))]
    edits.back_up(space.root, [storage.join(name, file) for file in changed])
    # The config goes last, so that after a kill the rest is still seen as an earlier run's.
    for file in sorted(present, key=lambda file: file == edits.CONFIG):
        storage.remove(storage.join(folder, file))
    for emptied, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):  # It may hold the user's files.
            os.rmdir(emptied)


def remove_run(space: Workspace, reward_models: Sequence[str]) -> None:
    """Only the chief may call it. The new run's logs replace the old ones once it starts."""
    assert space.manifest and space.local and space.folder
    _refuse_own_input(space, reward_models)
    for name in (names.SCORES, names.TRAINING_SCORES, names.REPORT):
        space.manifest.prepare_to_replace(name)
        (space.local / name).unlink(missing_ok=True)
    space.folder.sync()
    _remove_export(space, names.ADAPTER)
    _remove_export(space, names.MODEL)
    checkpoints = StepFolders(space.path(names.CHECKPOINTS), is_this_job=lambda record: True)
    for step in reversed(checkpoints.removable_steps()):
        checkpoints.remove(step)
