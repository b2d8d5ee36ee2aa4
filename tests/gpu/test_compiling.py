"""What XLA compiles for the cards, how often, and what it makes of a step."""

import pytest

from tests.gpu.runs import ON_CARDS, MockRun

pytestmark = pytest.mark.gpu


def compilations(dumps):
    """XLA dumps a program each time that it compiles one, but not when it loads one from the cache."""
    return len(list(dumps.glob("*before_optimizations.txt")))


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_programs_are_compiled_once_for_all_cards_and_never_again_on_a_resume(zoo, tmp_path, sharding):
    dumps = tmp_path / "dumps"
    # The cache's folder depends on these flags, so it starts empty.
    variables = {"cards": 3, "XLA_FLAGS": f"--xla_dump_to={dumps}"}
    model = zoo.model(num_hidden_layers=4 if sharding == "full" else 1)
    settings = zoo.job(Model_name=model, rows=32, Data_eval=zoo.data(rows=8), Hardware_sharding=sharding)
    settings |= ON_CARDS
    first = MockRun(tmp_path / "run", settings, **variables)
    assert "Compiling the step for 3 x " in first.log
    # Unsharded, the gradients, the update and evaluation each have a program. Under FSDP, training has
    # three segments and two passes of two kinds of block; evaluation has two segments and the two blocks.
    assert compilations(dumps) == {"none": 3, "full": 12}[sharding]

    dumps.rename(tmp_path / "first dumps")
    resumed = MockRun(tmp_path / "run", settings | {"Training_steps": 6}, **variables)
    assert (resumed.status["resumed_from"], resumed.status["step"]) == (4, 6)
    assert compilations(dumps) == 0


def test_a_step_of_one_card_is_one_cuda_graph(zoo, tmp_path):
    run = MockRun(tmp_path, zoo.job(Model_name=zoo.model(num_hidden_layers=12), rows=32) | ON_CARDS)
    assert run.status["kernels"] == ["attention", "norm", "activation"]
    assert run.last_step["graphs launched"] == 1
    assert run.last_step["kernels launched one by one"] == 0
