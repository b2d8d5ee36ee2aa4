"""python -m trainer --gin_file=... [--gin_param=...] [--mode=...]"""

import gc
import importlib
import logging
import os
import signal
import sys
from typing import NoReturn

from absl import app, flags
from absl import logging as absl_logging

from trainer import api
from trainer.api import COMPARE, MODES
from trainer.commands.terminal import ConsoleHandler, help_text, ignore_output_errors, version_text
from trainer.config.loading import load_config
from trainer.errors import Interrupted, TrainerError, UserError, printable
from trainer.runtime import environment, restart

GIN_FILES = flags.DEFINE_multi_string("gin_file", [], "A gin file: local, on gs:// or under gin/. Repeats.")
GIN_PARAMS = flags.DEFINE_multi_string("gin_param", [], "A binding, such as Training.epochs=5. Repeats.")
MODE = flags.DEFINE_string("mode", "train", f"One of {', '.join([*MODES, COMPARE])}.")
_HELP_FLAGS = ("--help", "-help", "-h", "-?", "--helpshort")


def _set_up_output() -> None:
    ignore_output_errors()
    logger = logging.getLogger("trainer")
    logger.setLevel(logging.INFO)
    logger.addHandler(ConsoleHandler())
    logger.propagate = False
    absl_logging.set_verbosity(absl_logging.WARNING)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _import_transformers_without_torch() -> None:
    """If PyTorch is installed, transformers would import it, which wastes seconds and 200 MB."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("transformers")
        finally:
            del sys.modules["torch"]


def _stop_now(*_: object) -> NoReturn:
    """Handles SIGTERM outside the training loop, where there is nothing to save."""
    raise Interrupted("Stopped. Run the same command again.")


def _run(folders: list[str]) -> None:
    if MODE.value == COMPARE:
        runs = [f"Compare.runs={ascii(folders)}"] if folders else []
        api.run(load_config(GIN_FILES.value, [*GIN_PARAMS.value, *runs]), MODE.value)
        return
    if folders:
        raise UserError(f"Unexpected argument {folders[0]!r}. Settings go in --gin_param='Scope.name=value'.")
    if not (GIN_FILES.value or GIN_PARAMS.value):
        raise UserError("Nothing to run. Try --gin_file=gin/quickstart.gin, or --help.")
    config = load_config(GIN_FILES.value, GIN_PARAMS.value, environment.prepare)
    _import_transformers_without_torch()
    api.run(config, MODE.value)


def main(arguments: list[str]) -> int:
    restart.allow()
    _set_up_output()
    gc.set_threshold(100_000)  # importing and tracing make millions of objects that all stay alive
    signal.signal(signal.SIGTERM, _stop_now)
    try:
        _run(arguments[1:])
    except restart.RestartNeeded as needed:
        print(needed, file=sys.stderr)
        restart.start_again(needed)
    except TrainerError as error:
        print(printable(f"{'' if isinstance(error, Interrupted) else 'Error: '}{error}"), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        return Interrupted.exit_code
    except OSError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        return TrainerError.exit_code
    return 0


def _parse_flags(arguments: list[str]) -> list[str]:
    for spellings, text in ((_HELP_FLAGS, help_text), (("--version",), version_text)):
        if set(spellings) & set(arguments):
            ignore_output_errors()
            print(text())
            sys.exit(0)
    try:
        return flags.FLAGS(arguments)
    except flags.Error as error:  # absl would exit with 1
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(UserError.exit_code)


if __name__ == "__main__":
    app.run(main, flags_parser=_parse_flags)
