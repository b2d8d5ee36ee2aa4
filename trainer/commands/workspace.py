"""What every mode does around its work: find the devices, claim the folder, record how it ended."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer import storage
from trainer.commands import ledger, outputs
from trainer.commands.connecting import connect_job
from trainer.commands.ownership import Ownership
from trainer.config import Config
from trainer.errors import Interrupted, TrainerError, UserError
from trainer.gin_config import resolved_text
from trainer.monitoring.journal import Status, json_line, write_text
from trainer.runtime.devices import Runtime
from trainer.runtime.peers import watching_peers


@dataclass(frozen=True)
class Workspace:
    config: Config
    runtime: Runtime
    folder: storage.RunFolder | None  # the chief's alone
    status: Status
    ownership: Ownership | None = None  # with the folder

    @property
    def local(self) -> Path | None:
        return self.folder.local if self.folder else None

    def path(self, name: str) -> str:
        return storage.join(self.config.required("Run.output_dir"), name)

    def refuse_strangers(self, *names: str) -> None:
        """Again, just before writing: a job may have run for days since it first looked."""
        if self.ownership:
            self.ownership.refuse_strangers_under(names)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local file that becomes `name` when the block succeeds. For the chief."""
        assert self.ownership
        with storage.writing(self.path(name)) as staged:
            yield staged
            self.refuse_strangers(name)
            self.ownership.record({name: {}})

    @contextlib.contextmanager
    def publishing(self, name: str, last: str) -> Iterator[Path]:
        """The same for a folder. Files that others have added to it stay."""
        assert self.ownership
        ours = self.ownership.files_of(name)
        with storage.publishing(self.path(name), last, keep=lambda file: file not in ours) as staged:
            yield staged
            self.refuse_strangers(name)
            self.ownership.record({name: ledger.checksums_in(staged)})

    def write(self, name: str, content: str | dict) -> None:
        if self.local:
            write_text(
                self.local / name, content if isinstance(content, str) else json_line(content, indent=2)
            )

    def begin(self) -> None:
        """From here on, this job's status and config are the folder's."""
        self.status.folder = self.local
        if self.ownership:
            self.ownership.record({})
        self.write(outputs.CONFIG, resolved_text(self.config))
        self.status.update(
            strategy=self.runtime.name, replicas=self.runtime.replicas, precision=self.runtime.precision
        )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block with no collective in it. If one worker's config or data is refused, all exit with 2."""
        try:
            yield
        except UserError:
            self.runtime.gather(np.ones(1, np.int64))
            raise
        if len(refused := np.flatnonzero(self.runtime.gather(np.zeros(1, np.int64)))):
            raise UserError(f"Worker {refused[0]} refused the job; its log has the cause.")


def claimed_folder(config: Config, mode: str) -> storage.RunFolder:
    Ownership(config).refuse_strangers(mode)
    return storage.RunFolder(config.required("Run.output_dir"), outputs.is_live)


def _record_failure(status: Status, error: BaseException) -> None:
    stopped = isinstance(error, Interrupted | KeyboardInterrupt)
    with contextlib.suppress(OSError, TrainerError):  # the first error is the one to report
        status.end(state="preempted" if stopped else "failed", error=str(error) or type(error).__name__)


@contextlib.contextmanager
def workspace(config: Config, mode: str) -> Iterator[Workspace]:
    runtime = connect_job(config, mode)
    status = Status(None)
    logger = logging.getLogger("trainer")
    with contextlib.ExitStack() as stack:
        if not runtime.is_chief:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        claim = stack.enter_context(contextlib.ExitStack())
        space = Workspace(config, runtime, None, status)

        def on_lost(reason: str) -> None:
            _record_failure(status, Interrupted(reason))
            if space.folder:
                space.folder.sync()

        try:
            with watching_peers(runtime, config.hardware.peer_timeout_seconds, on_lost):
                with space.together():
                    if runtime.is_chief:
                        folder = claim.enter_context(claimed_folder(config, mode))
                        # Read anew, since another job may have ended while this one waited for the claim.
                        space = Workspace(config, runtime, folder, status, Ownership(config))
                # A training run's status and config outlive other modes, and commands that are refused.
                if not (space.local and (space.local / outputs.JOB_FILE).exists()):
                    space.begin()
                elif mode != "train":
                    space.write(outputs.config_of(mode), resolved_text(config))
                yield space
                status.update(state="finished")
                if space.folder:
                    space.folder.sync()
        except BaseException as error:
            _record_failure(status, error)
            raise
