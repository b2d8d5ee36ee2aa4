import functools
import gc
import os

import pytest

gc.set_threshold(100_000)  # as the command line does: it speeds tracing up
# Nothing here may look for Google's hosts or the metadata address.
os.environ.update(NO_GCE_CHECK="true", TPU_LOAD_LIBRARY="0", TPU_SKIP_MDS_QUERY="1")
# Tiny models gain nothing from threads, which would spin against the other test process.
os.environ.update(OMP_NUM_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
# A tiny model's steps take less time than LLVM needs to optimise them. XLA's own passes still run.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported, as by PEFT

from trainer.runtime.environment import prepare  # noqa: E402

prepare()

import tensorflow as tf  # noqa: E402
from tensorflow.python.framework import ops  # noqa: E402

# Recording each op's Python stack takes a tenth of the time of tracing, and only adorns error messages.
ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise spend a second on the imported modules.


def pytest_unconfigure():
    gc.unfreeze()  # Otherwise Triton's bindings report their objects as leaked on exit.


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    os.environ["TRAINER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny checkpoints and data files, each made when first asked for."""
    from tests.support.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def plain(zoo, tmp_path_factory):
    from tests.support.layouts import plain_runs

    return plain_runs(zoo, tmp_path_factory)
