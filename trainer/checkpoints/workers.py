"""The processes that save and load a checkpoint together, and agree on every failure."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainer.checkpoints.format import DamagedCheckpoint
from trainer.errors import Interrupted, TrainerError, UserError

if TYPE_CHECKING:  # A process that only reads checkpoints need not import TensorFlow.
    from trainer.runtime.host_collectives import HostCollectives

_KINDS = (DamagedCheckpoint, Interrupted, UserError, TrainerError)


class Workers:
    """All must make the same calls in the same order. With no `hosts`, this process is alone.

    Work returns JSON data and holds no collective. It may take any time, since the heartbeat notices a lost
    worker. An error that it raises on one worker is raised on all, so that none is left waiting.
    """

    def __init__(self, hosts: "HostCollectives | None" = None) -> None:
        self.rank = hosts.rank if hosts else 0
        self.count = hosts.workers if hosts else 1
        self.is_chief = self.rank == 0
        self._job_hosts = hosts

    @property
    def hosts(self) -> "HostCollectives":
        assert self._job_hosts
        return self._job_hosts.for_checkpoints()

    def meet(self) -> None:
        """Call this first, from the main thread. Unlike the rest, it times out if a worker never comes."""
        if self._job_hosts:
            self._job_hosts.barrier()

    def is_lost_connection(self, error: BaseException) -> bool:
        return self._job_hosts is not None and isinstance(error, self._job_hosts.Error)

    def run_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Every worker's result, in rank order."""
        if self.count == 1:
            return [work()]
        return self.hosts.all_gather(self._run_sharing_errors(work))

    def run_on_chief(self, work: Callable[[], Any]) -> Any:
        if self.count == 1:
            return work()
        return self.hosts.broadcast(self._run_sharing_errors(work if self.is_chief else lambda: None))

    def try_on_all(self, work: Callable[[], Any]) -> list[Any]:
        """Like `run_on_all`, but only the chief's errors count, since the others may not see its folder.

        Another worker that fails gives None.
        """

        def attempt() -> Any:
            try:
                return work()
            except (TrainerError, OSError):
                if self.is_chief:
                    raise
                return None

        return self.run_on_all(attempt)

    def _run_sharing_errors(self, work: Callable[[], Any]) -> Any:
        try:
            result = work()
        except (TrainerError, OSError) as error:
            kind = next((kind for kind in _KINDS if isinstance(error, kind)), TrainerError)
            self.hosts.all_gather([_KINDS.index(kind), str(error)])
            raise
        for rank, failure in enumerate(self.hosts.all_gather(None)):
            if failure:
                kind_index, message = failure
                raise _KINDS[kind_index](f"{message} (on worker {rank})" if rank else message)
        return result
