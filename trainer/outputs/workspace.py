"""What every mode does around its work: find the devices, claim the folder, record how it ended."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import storage
from trainer.config import Config
from trainer.config.loading import find_secrets, resolved_text
from trainer.errors import Interrupted, TrainerError, UserError
from trainer.jobs.connect import connect_job
from trainer.migrations import outputs as migration
from trainer.monitoring.metrics_writer import Status, json_line
from trainer.outputs import edits
from trainer.outputs.manifest import Manifest, replaced_by
from trainer.redaction import mask_message
from trainer.runtime.devices import Runtime
from trainer.runtime.peers import watching_peers
from trainer.storage import output_names as names


@dataclass(frozen=True)
class Workspace:
    """A job's devices and its output folder. Only the chief writes to the folder."""

    config: Config
    runtime: Runtime
    folder: storage.RunFolder | None  # None on every worker but the chief
    status: Status
    manifest: Manifest | None = None  # set together with `folder`

    @property
    def local(self) -> Path | None:
        return self.folder.local if self.folder else None

    @property
    def root(self) -> str:
        return self.config.required("Run.output_dir")

    def path(self, name: str) -> str:
        return storage.join(self.root, name)

    @contextlib.contextmanager
    def publishing(self, name: str, last: str) -> Iterator[Path]:
        """Yields a folder that becomes `name` if the block succeeds. The user's files and edits are kept."""
        assert self.manifest
        written = self.manifest.files_of(name)
        replaced = self.manifest.files_of(replaced_by(name))
        ours = written | replaced
        with storage.publishing(self.path(name), last, keep=lambda file: file not in ours) as staged:
            yield staged
            self.manifest.refuse_foreign_files([name])
            fresh = storage.staged_checksums(staged, self.path(name))
            outgoing = edits.preserve_edits(self.root, name, staged, fresh, written, replaced)
            ours.update(outgoing)  # Any of these that the user wrote has been backed up.
            # After a kill, the old files must not pass for edits of the new ones.
            self.manifest.record({name: fresh, replaced_by(name): replaced | outgoing})
        if replaced or outgoing:
            self.manifest.record({replaced_by(name): {}})

    def write(self, name: str, content: str | dict, permissions: int = 0o666) -> None:
        if self.manifest:
            text = content if isinstance(content, str) else json_line(content, indent=2)
            with self.manifest.writing(name, self.local) as staged:
                staged.touch(permissions)
                staged.write_text(text, encoding="utf-8", errors="replace")

    def write_config(self, name: str) -> None:
        """The file must reproduce the job, so it keeps secrets. If it has any, only its owner may read it."""
        self.write(name, resolved_text(self.config), 0o600 if find_secrets(self.config).values else 0o666)

    def upgrade(self) -> None:
        """Adds the records that a folder from an earlier release lacks. Only the chief may call it."""
        assert self.manifest and self.local
        self.manifest.save_if_model_is_unlisted()
        if self.manifest.is_training_run and (scores := migration.find_training_scores(self.local)):
            self.write(names.TRAINING_SCORES, scores)

    def begin(self) -> None:
        """Replaces the folder's status.json and config.gin with this job's."""
        self.status.folder = self.local
        self.write_config(names.CONFIG)
        self.status.update(
            strategy=self.runtime.name, replicas=self.runtime.replicas, precision=self.runtime.precision
        )

    @contextlib.contextmanager
    def sharing_user_errors(self) -> Iterator[None]:
        """If the block raises UserError on one worker, it does so on all. It must hold no collective."""
        try:
            yield
        except UserError:
            self.runtime.hosts.all_gather(True)
            raise
        refused = self.runtime.hosts.all_gather(False)
        if any(refused):
            raise UserError(f"Worker {refused.index(True)} refused the job; its log has the cause.")

    def ask_chief(self, question: Callable[[], Any]) -> Any:
        """Calls `question` on the chief alone. Every worker gets its result, as JSON data, or a UserError."""
        with self.sharing_user_errors():
            answer = question() if self.runtime.is_chief else None
        return self.runtime.hosts.broadcast(answer)


def claimed_folder(config: Config, mode: str) -> storage.RunFolder:
    Manifest(config).refuse_for_mode(mode)
    return storage.RunFolder(config.required("Run.output_dir"), names.is_live)


def _record_failure(config: Config, status: Status, error: BaseException) -> None:
    stopped = isinstance(error, Interrupted | KeyboardInterrupt)
    message = mask_message(str(error) or type(error).__name__, find_secrets(config).values)
    with contextlib.suppress(OSError, TrainerError):  # the first error is the one to report
        status.end(state="preempted" if stopped else "failed", error=message)


@contextlib.contextmanager
def workspace(config: Config, mode: str) -> Iterator[Workspace]:
    runtime = connect_job(config, mode)
    status = Status(None)
    logger = logging.getLogger("trainer")
    with contextlib.ExitStack() as stack:
        if not runtime.is_chief:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        space = Workspace(config, runtime, None, status)

        def on_lost(reason: str) -> None:
            _record_failure(config, status, Interrupted(reason))
            if space.folder:
                space.folder.sync()

        try:
            with watching_peers(runtime, config.hardware.peer_timeout_seconds, on_lost):
                with space.sharing_user_errors():
                    if runtime.is_chief:
                        folder = stack.enter_context(claimed_folder(config, mode))
                        # Read anew, since another job may have ended while this one waited for the claim.
                        space = Workspace(config, runtime, folder, status, Manifest(config))
                        space.upgrade()
                # Neither another mode nor a refused command may overwrite a training run's status and config.
                if not (space.local and (space.local / names.JOB_FILE).exists()):
                    space.begin()
                elif mode != "train":
                    space.write_config(names.config_of(mode))
                yield space
                status.update(state="finished")
                if space.folder:
                    space.folder.sync()
        except BaseException as error:
            _record_failure(config, status, error)
            raise
