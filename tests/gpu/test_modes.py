"""The other modes, and the choices that depend on the card."""

import pytest

from tests.gpu.runs import ON_CARDS, MockRun
from tests.support import jobs

pytestmark = pytest.mark.gpu


def test_the_check_fails_where_no_kernel_runs(zoo, tmp_path):
    run = MockRun(tmp_path, zoo.job(shallow=True) | ON_CARDS, "check", code=1)
    assert run.json("check.json")["first_disagreement"] == "device"


def test_features_are_predicted_on_two_cards_and_exported_beside_them(zoo, tmp_path):
    settings = zoo.job("features", shallow=True, Data_train=None, Data_predict=zoo.data(rows=5)) | ON_CARDS
    assert len(MockRun(tmp_path, settings, "predict", cards=2).predictions) == 5
    MockRun(tmp_path, settings, "export", cards=2)
    assert (tmp_path / "saved_model/1/saved_model.pb").exists()


@pytest.mark.parametrize(("capability", "precision"), [("80", "bfloat16"), ("75", "float32")])
def test_gemma_needs_no_setting(zoo, tmp_path, capability, precision):
    settings = zoo.job("causal_lm", "gemma", shallow=True, Hardware_kernels="off") | ON_CARDS
    assert MockRun(tmp_path, settings, MOCK_CUDA_CAPABILITY=capability).status["precision"] == precision


def test_a_users_own_task_and_keras_layer_train_on_two_cards(zoo, tmp_path):
    ratings = tmp_path / "ratings.txt"
    ratings.write_text("".join(f"{1 + row % 5}\tw{row} w1\n" for row in range(32)))
    settings = zoo.job(shallow=True, Data_train=str(ratings)) | ON_CARDS | {"Hardware_sharding": "full"}
    del settings["Run_task"]
    run = MockRun(
        tmp_path / "run", settings, cards=2, flags=[f"--gin_file={jobs.ROOT}/examples/star_ratings.gin"]
    )
    assert run.last_step["copies to host"] == 0
    assert (tmp_path / "run/model/trainer_weights.safetensors").exists()
