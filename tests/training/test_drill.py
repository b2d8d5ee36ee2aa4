"""A short fault drill."""

import pytest

from tests.support.drill import Drill
from tests.support.forks import fork_server
from tests.support.gcs import emulated_gcs
from tests.support.traps import Trap
from tests.support.unbroken import job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def drill(zoo, tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patches,
        emulated_gcs(lease_seconds=0.6) as gcs,
        fork_server() as forks,
    ):
        patches.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.05)
        yield Drill(forks, gcs, tmp_path_factory.mktemp("drill"), job(zoo), seed=1)


def test_a_run_on_a_failing_bucket(drill):
    kinds = ["kill in a save", "kill in the export", "flipped bit", "429", "503", "cut stream"]
    drill.one_run(kinds)
    assert all(drill.counts[kind] for kind in kinds), drill.counts


def test_a_disk_that_fills_in_the_export_gets_a_plain_message(drill, tmp_path):
    full = drill.forks.start(tmp_path, drill.settings, Trap("export", 1, 1000), Data_eval=None)
    full.assert_ends(1, f"File too large: '{tmp_path}/model'")
    assert not (tmp_path / "model").exists()
