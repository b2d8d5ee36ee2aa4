"""Real trainer processes that start at once: forks of a server that has imported TensorFlow and run nothing.

with fork_server() as forks:
    assert forks.start(folder, settings, trap=Trap("step", 3, "SIGKILL")).wait() == -signal.SIGKILL
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.traps import Trap

# The server outlives the test that starts it, and so must not inherit that test's variables.
_FIRST_ENVIRONMENT = dict(os.environ)


class Process:
    def __init__(self, ask, pid):
        self._ask, self.pid, self.code, self.output = ask, pid, None, ""

    def poll(self):
        if self.code is None:
            self.code, text = self._ask("poll", self.pid)
            self.output += text
        return self.code

    def wait_until(self, condition, seconds=180):
        deadline = time.monotonic() + seconds
        while True:
            ended = self.poll() is not None
            if condition():
                return
            assert not ended and time.monotonic() < deadline, self.output
            time.sleep(0.02)

    def wait(self, seconds=180):
        self.wait_until(lambda: self.code is not None, seconds)
        return self.code

    def assert_ends(self, code, text=""):
        assert self.wait() == code, f"exit code {self.code}:\n{self.output}"
        assert text in self.output and "Traceback" not in self.output, self.output

    def signal(self, number):
        if self.code is None:  # The id is ours until the server has reaped it.
            os.kill(self.pid, number)


class Forks:
    def __init__(self, server):
        self._server = server
        self._started = []

    def _ask(self, *request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())

    def start(self, folder, settings, trap=None, environment=None, flags=(), first=None, **more):
        """`first` is a module-level function for the new process to call."""
        from tests.support import jobs

        arguments = [*flags, *jobs.command(folder, settings, **more)[3:]]
        variables, name = (
            {**os.environ, **(environment or {})},
            first and f"{first.__module__}:{first.__name__}",
        )
        self._started.append(Process(self._ask, self._ask("start", arguments, variables, trap, name)))
        return self._started[-1]

    def kill_all(self):
        for process in self._started:
            process.signal(signal.SIGKILL)
            process.wait()


@functools.cache
def _server(**variables):
    """One server serves all of this process's tests, since its imports take seconds."""
    server = subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        env=_FIRST_ENVIRONMENT | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


@contextlib.contextmanager
def fork_server(**variables):
    """TensorFlow is imported with `variables` set. Processes that are still running at the end are killed."""
    forks = Forks(_server(**variables))
    try:
        yield forks
    finally:
        forks.kill_all()


def _train(arguments, environment, trap, first):
    from absl import app

    from trainer import __main__ as entry

    # Writing bytecode would count among a trap's file operations, and a limit on size would cut it short.
    sys.dont_write_bytecode = True
    sys.orig_argv = [sys.executable, "-m", "trainer", *arguments]  # for a run that starts itself again
    os.environ.clear()
    os.environ.update(environment)
    if first:
        pkgutil.resolve_name(first)()
    if trap:
        Trap(*trap).set()
    try:
        app.run(entry.main, ["trainer", *arguments])
    except SystemExit as end:
        # Through Python's shutdown, which is where TensorFlow tends to hang or abort.
        ctypes.pythonapi.Py_Exit(end.code)


def _import_everything():
    from trainer import __main__ as entry
    from trainer.runtime.environment import prepare

    prepare()
    entry._import_transformers_without_torch()
    for name in (
        "trainer.commands.train",
        "trainer.tasks.classification.task",
        "trainer.storage.gcs.mirror",
    ):
        importlib.import_module(name)
    for name in ("AutoConfig", "AutoTokenizer", "BertConfig", "PreTrainedTokenizerFast"):
        getattr(sys.modules["transformers"], name)
    # The real gap would be most of a tiny run's time.
    sys.modules["trainer.storage.gcs.transfer"].WRITE_GAP_SECONDS = 0.05
    gc.freeze()  # Collecting the imported modules would copy their pages in every fork.


def _serve():
    _import_everything()
    outputs = {}
    for line in sys.stdin:
        request, *arguments = json.loads(line)
        if request == "start":
            reading, writing = os.pipe()
            if not (pid := os.fork()):
                os.dup2(writing, 1)
                os.dup2(writing, 2)
                _train(*arguments)
            os.close(writing)
            os.set_blocking(reading, False)
            outputs[pid], reply = reading, pid
        else:
            ended, status = os.waitpid(pid := arguments[0], os.WNOHANG)
            text = b""
            with contextlib.suppress(BlockingIOError):
                text = os.read(outputs[pid], 2**20)
            if ended:
                os.close(outputs.pop(pid))
            reply = (os.waitstatus_to_exitcode(status) if ended else None, text.decode(errors="replace"))
        print(json.dumps(reply), flush=True)
    for pid in outputs:
        os.kill(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    _serve()
