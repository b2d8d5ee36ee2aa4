"""A lease on a gs:// folder: a lock object that expires unless its holder keeps rewriting it.

Every write is a compare-and-swap on the generation, so only one process can win. Clocks are never
compared between hosts: a newcomer watches the generation for a lease's length, on its own clock.
"""

import io
import json
import logging
import os
import secrets
import socket
import threading
import time
from typing import NamedTuple, Self

from trainer.errors import Interrupted, TrainerError, UserError
from trainer.storage.gcs import objects, transfer
from trainer.storage.gcs.client import Changed
from trainer.storage.paths import join
from trainer.storage.retries import seconds_from_environment

logger = logging.getLogger("trainer")


class _Holder(NamedTuple):
    generation: int
    token: str
    name: str
    seconds: float


def _now() -> float:
    # CLOCK_BOOTTIME runs on while the machine is suspended, as the lease does.
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Lease:
    def __init__(self, folder: str) -> None:
        self._folder = folder.rstrip("/") + "/"
        self._path = join(self._folder, ".lease")
        # A shorter lease could not be renewed in time at one write a second.
        shortest = 2 * transfer.WRITE_GAP_SECONDS
        self._seconds = max(shortest, seconds_from_environment("TRAINER_LEASE_SECONDS", 30))
        self._token = secrets.token_hex(16)
        self._generation = 0
        self._safe_until = 0.0
        self._failure: TrainerError | None = None
        self._writing = threading.Lock()
        self._stop = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def __enter__(self) -> Self:
        self._acquire()
        transfer.fences[self._folder] = self.confirm
        self._renewer.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop.set()
        self._renewer.join()
        if self._failure:
            return  # The fence stays, to stop a save that is still under way.
        transfer.fences.pop(self._folder, None)
        try:
            objects.delete(self._path, if_generation=self._generation)
        except TrainerError as failure:
            logger.warning("Could not release %s, so the next run will wait it out: %s", self._path, failure)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def confirm(self) -> None:
        """Raise unless the lease is certainly still held. Waits only when a renewal is overdue."""
        if _now() > self._safe_until:
            with self._writing:
                if _now() > self._safe_until:
                    self._renew()
        self.check()

    def _read_holder(self) -> _Holder | None:
        try:
            data, generation = objects.read_versioned(self._path)
        except FileNotFoundError:
            return None
        try:
            content = json.loads(data)
            return _Holder(generation, content["token"], content["holder"], float(content["seconds"]))
        except (ValueError, KeyError, TypeError):
            return _Holder(generation, "", "an unknown process", self._seconds)

    def _write(self, replacing: int) -> bool:
        """False if another process has written the lease since that generation."""
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        data = json.dumps({"token": self._token, "holder": holder, "seconds": self._seconds}).encode()
        started = _now()
        try:
            self._generation = transfer.send(io.BytesIO(data), self._path, if_generation=replacing)
        except Changed:
            # A write whose reply was lost makes its own retry fail.
            current = self._read_holder()
            if current is None or current.token != self._token:
                return False
            self._generation = current.generation
        # The rest of the lease is the margin for a write that has passed the fence to arrive.
        self._safe_until = started + self._seconds * 2 / 3
        return True

    def _acquire(self) -> None:
        watched = None
        since = 0.0
        renewals = 0
        while True:
            holder = self._read_holder()
            if holder and holder != watched:
                if watched is None:
                    logger.info(
                        "%s is claimed by %s. Waiting up to %g seconds to see if it is still running.",
                        *(self._folder, holder.name, holder.seconds),
                    )
                else:
                    renewals += 1
                watched = holder
                since = _now()
                # One change proves nothing: a killed holder's last write may arrive late.
                if renewals == 2:
                    raise UserError(
                        f"Another run ({holder.name}) is writing to {self._folder}. "
                        "Stop it, or choose another Run.output_dir."
                    )
            if holder is None or _now() - since >= holder.seconds:
                if self._write(replacing=holder.generation if holder else 0):
                    return
            else:
                time.sleep(min(1, holder.seconds / 10))

    def _renew(self) -> None:
        if self._failure:
            return
        try:
            if not self._write(replacing=self._generation):
                self._failure = TrainerError(
                    f"This run lost its claim on {self._folder}: another run took the folder over, "
                    f"or {self._path} was removed. It writes nothing more there."
                )
        except TrainerError as error:
            self._failure = error
        except Exception as error:
            self._failure = Interrupted(f"Could not renew {self._path}: {error!r}")

    def _keep_renewing(self) -> None:
        interval = max(self._seconds / 6, transfer.WRITE_GAP_SECONDS)
        while not self._failure and not self._stop.wait(interval):
            with self._writing:
                self._renew()
