"""Where the log goes: the command line's streams, or a notebook's cell."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from trainer.errors import printable


class Console(logging.Handler):
    """Looks its stream up at each line, since the progress bar redirects both."""

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        text = f"{record.levelname.capitalize()}: " * warns + printable(record.getMessage())
        print(text, file=sys.stderr if warns else sys.stdout, flush=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextlib.contextmanager
def shown_in_notebook() -> Iterator[None]:
    """The summary and progress, as the command line prints them, unless the user has set the log up."""
    logger = logging.getLogger("trainer")
    if not _in_notebook() or logger.level or logger.handlers or logger.isEnabledFor(logging.INFO):
        yield
        return
    handler = Console()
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
