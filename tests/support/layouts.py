"""A task's plain run, and what the same job must give in any other layout."""

import numpy as np
import pytest

from tests.support import jobs


def plain_runs(zoo, tmp_path_factory):
    """Gives the settings and output of a task on one replica, unpacked and in one micro-batch."""
    runs = {}

    def of(task, family=None, **more):
        key = (task, family, *more.items())
        if key not in runs:
            settings = zoo.job(
                task,
                family,
                shallow=task != "classification" and not family,
                Model_dropout=0.2,
                Training_eval_every=100,
                **{"Data_eval": zoo.data(task, 7)} | more,
            )
            runs[key] = settings, jobs.run(tmp_path_factory.mktemp(task), settings, Data_pack=False)
        return runs[key]

    return of


def assert_same_figures(ours, wanted):
    np.testing.assert_allclose(ours.losses, wanted.losses, atol=1e-4, rtol=0)
    np.testing.assert_allclose(ours.column("grad_norm"), wanted.column("grad_norm"), rtol=1e-3)
    scores = [
        {name: value for name, value in each.json("eval.json").items() if np.isscalar(value)}
        for each in (ours, wanted)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def assert_same_with(layout, settings, wanted, folder):
    """Runs the job in `layout`, and compares its losses, scores and trained weights with `wanted`'s."""
    ours = jobs.run(folder, settings, **layout)
    assert_same_figures(ours, wanted)
    jobs.assert_same_run(ours, wanted)
    return ours
