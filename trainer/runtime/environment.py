"""Settings that TensorFlow reads once, when it is imported."""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator

from trainer.config import Hardware
from trainer.errors import UserError
from trainer.runtime import compilation_cache, machine
from trainer.tracing.python_stack import call_in_large_chunk

_DEFAULTS = {
    # Off by default on AMD CPUs, where it saves a third of a step.
    "TF_ENABLE_ONEDNN_OPTS": "1",
    # Errors that matter also arrive as exceptions; fatal ones are still printed.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    # Wins over a backend that another project left in ~/.keras/keras.json.
    "KERAS_BACKEND": "tensorflow",
}


def prepare(hardware: Hardware | None = None) -> None:
    """Sets the variables that the user has not set, then imports TensorFlow quietly.

    TF_CPP_MIN_LOG_LEVEL=0 brings TensorFlow's own messages back. TF_USE_LEGACY_KERAS is harmless:
    it redirects tf.keras only, and the trainer imports keras itself.
    """
    if "tensorflow" not in sys.modules:
        for name, value in (_DEFAULTS | tpu_variables(hardware or Hardware())).items():
            os.environ.setdefault(name, value)
        compilation_cache.set_flags(hardware or Hardware())
    keras = sys.modules.get("keras")
    backend = keras.config.backend() if keras else os.environ.get("KERAS_BACKEND")
    if backend and backend != "tensorflow":
        raise UserError(f"Keras is set to its {backend} backend. Run with KERAS_BACKEND=tensorflow.")
    if "tensorflow" in sys.modules:
        return
    quiet = os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0"
    with _holding_back_stderr() if quiet else contextlib.nullcontext():
        call_in_large_chunk(importlib.import_module, "tensorflow")
    if quiet:
        logging.getLogger("tensorflow").setLevel(logging.ERROR)


def tpu_variables(hardware: Hardware) -> dict[str, str]:
    if not machine.has_tpu_build():
        return {}
    libtpu = machine.libtpu()
    one_host = machine.wants_tpu(hardware) and machine.local_tpu() and not machine.pod_name(hardware)
    if not one_host or not libtpu or machine.unsupported_tpu():
        # A pod's chips belong to its workers. With no chips, libtpu would search the network for some.
        return {"TPU_LOAD_LIBRARY": "0"}
    return {
        "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
        "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": str(libtpu),
    }


@contextlib.contextmanager
def _holding_back_stderr() -> Iterator[None]:
    """Shows what was written to stderr only if the block fails.

    TensorFlow's libraries log while they load, before they read the log level. A child process
    holds the text, so that it is shown even when a library aborts this one.
    """
    echo = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"
    command = [sys.executable, "-I", "-S", "-c", echo]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as holder:
        assert holder.stdin
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(holder.stdin.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
        holder.kill()
