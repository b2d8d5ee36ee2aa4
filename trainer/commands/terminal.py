"""The text of --help and --version, and where the log goes: a terminal or a notebook."""

import contextlib
import importlib.metadata
import io
import logging
import os
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, TextIO

from trainer.config.loading import shipped_files
from trainer.errors import printable

_HELP = """\
Fine-tunes Hugging Face checkpoints with TensorFlow.

  python -m trainer [--mode=MODE] --gin_file=FILE --gin_param='Scope.name=value'
  python -m trainer --mode=compare RUN_FOLDER RUN_FOLDER...

Flags:
  --gin_file    a gin file: local, on gs:// or one of those below; repeats
  --gin_param   one setting, which wins over the files; repeats
  --mode        one of the modes below
  --version     print the version

Modes:
  train     train on Data.train; the same command resumes it (the default)
  eval      score Model.name on Data.eval
  predict   write predictions.jsonl for Data.predict
  export    write Model.name as a SavedModel, for TensorFlow Serving
  plan      work out memory and layout, without training
  find_lr   try learning rates, and suggest one
  check     test that these devices give the results of float32 on a CPU
  compare   show several runs' scores and settings, and write compare.html

Shipped gin files:
{files}

Example:
  python -m trainer --gin_file=gin/tasks/classification.gin \\
    --gin_param='Model.name="google/bert_uncased_L-2_H-128_A-2"' \\
    --gin_param='Data.train="reviews.csv"' \\
    --gin_param='Run.output_dir="runs/first"'

docs/reference.md describes every setting."""


def help_text() -> str:
    return _HELP.format(files=textwrap.indent("\n".join(shipped_files()), "  "))


def version_text() -> str:
    return f"tf-trainer {importlib.metadata.version('tf-trainer')}"


class _LossyFile(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # The reader has gone, as `head` does, or the log's disk is full.
            return len(data)


def _reopen_lossy(stream: TextIO | None, descriptor: int) -> TextIO:
    if stream is None:
        # The stream was closed from the start. The next file to open would get its descriptor and its text.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        os.set_inheritable(descriptor, True)
    return io.TextIOWrapper(
        io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False)),
        encoding=stream.encoding if stream else None,
        errors="backslashreplace",
        line_buffering=True,
    )


def ignore_output_errors() -> None:
    """Drops text that cannot be printed, so that losing stdout or stderr does not end the job."""
    sys.stdout = _reopen_lossy(sys.stdout, 1)
    sys.stderr = _reopen_lossy(sys.stderr, 2)


class ConsoleHandler(logging.Handler):
    """Looks up sys.stdout or sys.stderr for each line, since the progress bar redirects both."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        text = f"{record.levelname.capitalize()}: " * warns + printable(record.getMessage())
        print(text, file=sys.stderr if warns else sys.stdout, flush=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def logging_to_notebook() -> Iterator[None]:
    """In a notebook, prints the log as the command line does, unless the user has configured logging."""
    logger = logging.getLogger("trainer")
    if not _in_notebook() or logger.level or logger.handlers or logger.isEnabledFor(logging.INFO):
        yield
        return
    handler = ConsoleHandler()
    propagates = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = propagates
