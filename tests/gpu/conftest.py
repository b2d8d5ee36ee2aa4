import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_cache(token_cache, tmp_path_factory):
    """Triton takes seconds for each kernel, so the processes of one pytest run share what it has compiled."""
    root = tmp_path_factory.getbasetemp()
    of_this_run = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    os.environ["TRAINER_CACHE"] = str(of_this_run / "gpu-cache")
