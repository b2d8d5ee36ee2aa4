"""Cards with less memory than the plan was told: the run goes on in a smaller layout.

No kernel runs, but copies do. So the export must hold the starting weights, which shows that they came
through the change of layout. The tests on CPUs show that the losses are those of an unbroken run.
"""

import numpy as np
import pytest
import safetensors.numpy

from tests.gpu.runs import ON_CARDS, MockRun
from tests.support import zoo as tiny

pytestmark = pytest.mark.gpu

ROWS = 256


def memory(*mib):
    """TensorFlow would otherwise leave up to 1,800 MiB of each card free."""
    return {
        "cards": len(mib),
        "MOCK_CUDA_MIB": ",".join(map(str, mib)),
        "MOCK_CUDA_CAPABILITY": "75",  # For newer cards, XLA spends half of its time on choosing tiles.
        "TF_DEVICE_MIN_SYS_MEMORY_IN_MB": "1",
    }


@pytest.fixture
def settings(zoo, tmp_path):
    """The weights and moments take 210 MiB, the gradients 70 MiB, and a row's activations about 3.5 MiB."""
    records = [{"text": "w1 " * 70, "label": tiny.LABELS["classification"][row % 3]} for row in range(ROWS)]
    model = zoo.model(hidden_size=1024, intermediate_size=2048, num_attention_heads=16, num_hidden_layers=2)
    return (
        zoo.job(Model_name=model, Data_train=tiny.write_jsonl(tmp_path / "long.jsonl", records))
        | ON_CARDS
        | {"Data_max_length": 64, "Training_batch_size": ROWS, "Training_steps": 2}
        | {"Hardware_memory_gb": 80, "Hardware_kernels": "off"}
    )


def assert_recovered(run, settings):
    assert "ran out of memory" in run.log
    assert (run.status["state"], run.status["step"]) == ("finished", 2)
    exported = run.weights
    for name, weight in safetensors.numpy.load_file(f"{settings['Model_name']}/model.safetensors").items():
        np.testing.assert_array_equal(exported[name], weight, err_msg=name)


@pytest.mark.parametrize(("mib", "sharding"), [((1000,), "none"), ((6000, 420), "full")], ids=str)
def test_fewer_rows_at_once(settings, tmp_path, mib, sharding):
    run = MockRun(tmp_path / "run", settings | {"Hardware_sharding": sharding}, **memory(*mib))
    assert_recovered(run, settings)
    assert run.status["micro_batch_size"] < ROWS // len(mib)
    assert run.status["sharding"] == sharding
    # A single program has no large result that XLA could lose.
    assert ("Starting again" in run.log) == (len(mib) > 1)


def test_a_program_that_calls_the_trainer_is_not_replaced(settings, tmp_path):
    (tmp_path / "in-process.gin").write_text("import tests.gpu.no_restart\n")
    flags = [f"--gin_file={tmp_path}/in-process.gin"]
    run = MockRun(tmp_path / "run", settings, flags=flags, **memory(6000, 730))
    assert_recovered(run, settings)
    assert "Starting again" not in run.log


def test_the_update_program_runs_out(settings, tmp_path):
    (tmp_path / "hungry.gin").write_text("import tests.gpu.hungry_update\n")
    # With no room for a second copy of the state, its memory must really have come back.
    small = settings | {"Training_batch_size": 4}
    run = MockRun(tmp_path / "run", small, flags=[f"--gin_file={tmp_path}/hungry.gin"], **memory(420, 420))
    assert_recovered(run, settings)
    assert run.log.count("ran out of memory") == 1


@pytest.mark.parametrize("mib", [(260,) * 4, (200,) * 4], ids=["no row fits", "the state does not fit"])
def test_a_higher_level_of_sharding(settings, tmp_path, mib):
    run = MockRun(
        tmp_path / "run", settings | {"Training_batch_size": 4, "Model_recompute": True}, **memory(*mib)
    )
    assert_recovered(run, settings)
    assert run.status["sharding"] != "none"


def test_evaluation_runs_out(settings, tmp_path):
    run = MockRun(tmp_path / "run", settings | {"Data_eval": settings["Data_train"]}, "eval", **memory(280))
    assert "ran out of memory" in run.log
    assert run.json("eval.json")["examples"] == ROWS


def test_if_nothing_fits_the_message_names_remedies(settings, tmp_path):
    run = MockRun(tmp_path / "run", settings, code=2, **memory(150))
    assert "Model.lora_rank" in run.log
