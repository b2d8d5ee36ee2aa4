"""Which level a job gets, and what it is told when none fits."""

import logging
import re

import pytest

from benchmarks.support import synthetic
from tests.planning.test_planning import plan_of
from tests.support import jobs
from trainer import UserError
from trainer.planning.memory import GIB


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return {
        "Run_task": "causal_lm",
        "Model_name": synthetic.model("llama-7b", tmp_path_factory.mktemp("configs")),
        "Data_max_length": 2048,
        "Hardware_precision": "bfloat16",
    }


def test_a_7b_llama_trains_in_full_on_eight_cards_of_40_gib(llama, caplog):
    with caplog.at_level(logging.INFO, "trainer"):
        plan = plan_of(Hardware_memory_gb=40, Hardware_devices=8, **llama)
    assert plan["parameters"] == 6_738_415_616  # Llama 2's published count
    assert (plan["sharding"], plan["replicas"], plan["recompute"]) == ("full", 8, True)
    assert 16 * plan["parameters"] / 8 < plan["peak_bytes"] <= 40 * GIB
    table = 4 * 32_000 * 4096
    assert plan["host_bytes"] == pytest.approx(12 * plan["parameters"] + table + 2 * GIB, rel=1e-4)
    assert re.search(
        r'Sharding: full \("optimizer" would need [\d.]+ GiB.*77.8 GiB of host memory', caplog.text
    )


def test_a_host_needs_its_own_cards_share_of_a_70b_llama(llama, tmp_path):
    settings = llama | {"Model_name": synthetic.model("llama-70b", tmp_path), "Hardware_memory_gb": 80}
    table = 4 * 32_000 * 8192
    for told, hosts in [({}, 8), ({"Hardware_devices_per_host": 4}, 16)]:
        plan = plan_of(Hardware_devices=64, **settings, **told)
        share = 12 * plan["parameters"] / hosts
        assert plan["host_bytes"] == pytest.approx(share + table + 2 * GIB, rel=1e-4)
        assert plan["host_bytes"] < 128 * GIB
    # With LoRA, loading or exporting the largest tensor takes more than saving.
    assert plan_of(Hardware_devices=64, Model_lora_rank=16, **settings)["host_bytes"] == 2 * table + 2 * GIB


@pytest.mark.parametrize(("gib", "level"), [(180, "none"), (80, "optimizer")])
def test_auto_takes_the_lowest_level_that_fits(llama, gib, level):
    plan = plan_of(Hardware_memory_gb=gib, Hardware_devices=8, Training_batch_size=8, **llama)
    assert plan["sharding"] == level


def test_the_message_gives_the_fewest_devices_that_would_do(llama):
    settings = llama | {"Hardware_memory_gb": 24}
    with pytest.raises(UserError, match=r"(\d+) such devices would do\.") as refusal:
        plan_of(**settings)
    devices = int(re.search(r"(\d+) such", str(refusal.value))[1])
    assert plan_of(Hardware_devices=devices, **settings)["sharding"] == "full"
    with pytest.raises(
        UserError, match=f'sharding "full" over {devices - 1} devices.*{devices} such devices'
    ):
        plan_of(Hardware_devices=devices - 1, **settings)
    with pytest.raises(UserError, match='should fit on these devices with Hardware.sharding="full"'):
        plan_of(Hardware_devices=devices, Hardware_sharding="none", **settings)
    with pytest.raises(UserError, match="More devices would not be enough"):
        plan_of(**settings | {"Hardware_memory_gb": 2})


def test_adafactor_is_never_sharded(llama):
    settings = llama | {"Optimizer_name": "adafactor", "Hardware_memory_gb": 40, "Hardware_devices": 8}
    with pytest.raises(UserError, match='Adafactor needs whole matrices. Set Optimizer.name="adamw"'):
        plan_of(Hardware_sharding="optimizer", **settings)
    with pytest.raises(UserError, match='One row .* should fit on these devices with Optimizer.name="adamw"'):
        plan_of(**settings)


def test_one_device_has_nothing_to_share(zoo, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "trainer"):
        output = jobs.run(tmp_path, zoo.job(shallow=True, Training_steps=1), Hardware_sharding="full")
    assert output.json("status.json")["sharding"] == "none"
    assert "none (there is one device)" in caplog.text
