"""Makes something happen to a trainer process at a chosen moment, however busy the machine is."""

import itertools
import os
import resource
import signal
import sys
import threading
from typing import NamedTuple

SPRUNG = "The trap has sprung."
_OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "http.client.send")


class Trap(NamedTuple):
    """`place` is one of:

    start   `count` seconds after the process starts
    step    after step `count` or the first one beyond it, with the save before it committed
    save    at the `count`th file operation or request of the saves
    export  the same, from the start of the export

    `action` is a signal's name, or a size in bytes beyond which no file can grow any more.
    """

    place: str
    count: float
    action: str | int

    def spring(self):
        os.write(1, f"{SPRUNG}\n".encode())
        if isinstance(self.action, str):
            signal.raise_signal(signal.Signals[self.action])
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (self.action, self.action))

    def set(self, patch=setattr):
        """In a test's own process, pass monkeypatch.setattr, and use only the place "step"."""
        from trainer.outputs import results

        if self.place == "start":
            timer = threading.Timer(self.count, self.spring)
            timer.daemon = True
            timer.start()
        elif self.place == "step":
            self._after_step(patch)
        elif self.place == "save":
            self._at_operation(lambda: threading.current_thread().name == "checkpoint")
        else:
            export = results.export_model

            def export_model(*arguments):
                self._at_operation(lambda: threading.current_thread() is threading.main_thread())
                export(*arguments)

            patch(results, "export_model", export_model)

    def _after_step(self, patch):
        from trainer.monitoring.console import Progress

        advance, calls = Progress.advance, itertools.count()

        def advanced(progress, step):
            advance(progress, step)
            if step >= self.count and not next(calls):
                for thread in threading.enumerate():
                    if thread.name == "checkpoint":
                        thread.join()
                self.spring()

        patch(Progress, "advance", advanced)

    def _at_operation(self, watched):
        operations = itertools.count(1)

        def hook(event, _):
            if event in _OPERATIONS and watched() and next(operations) == self.count:
                self.spring()

        sys.addaudithook(hook)
