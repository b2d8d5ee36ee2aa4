"""Several training sources, mixed by weights."""

import logging
import random
from collections import Counter

import numpy as np
import pytest

import trainer
from tests.data.test_other_sources import with_class_names
from tests.support import jobs
from tests.support.layouts import assert_same_with
from tests.support.traps import Trap
from tests.support.zoo import write_jsonl
from trainer.data.batching.order import MixedOrder
from trainer.errors import Interrupted, UserError
from trainer.jobs.job import Job


@pytest.mark.parametrize("seed", range(20))
def test_shares_follow_the_weights_and_each_pass_is_a_permutation(seed):
    rng = random.Random(seed)
    counts = [rng.randint(1, 40) for _ in range(rng.randint(1, 5))]
    weights = [rng.choice([0.01, 0.3, 1, 2, 7.5]) for _ in counts]
    order = MixedOrder(counts, weights, rng.randint(1, 20), seed)
    steps = [order.draws(step) for step in range(1, 41)]
    assert {len(examples) for examples, _ in steps} == {order.batch_size}
    examples, passes = map(np.concatenate, zip(*steps, strict=True))
    assert max(Counter(zip(examples, passes, strict=True)).values()) == 1
    sources = np.searchsorted(np.cumsum(counts), examples, "right")
    for source, count in enumerate(counts):
        own = passes[sources == source]
        assert abs(len(own) - len(examples) * weights[source] / sum(weights)) <= len(counts) / 2
        assert own.tolist() == [draw // count for draw in range(len(own))]
    again = MixedOrder(counts, weights, order.batch_size, seed)
    assert again.draws(33)[0].tolist() == steps[32][0].tolist()
    assert len(again.draws(10**14)[0]) == order.batch_size


def mixed(zoo, task, **more):
    """The small source comes round twice within a step."""
    mixture = {zoo.data(task): 1, zoo.data("text" if task == "causal_lm" else task, 3): 3}
    return zoo.job(task, shallow=True, Data_train=None, Data_mixture=mixture, Model_dropout=0.2, **more)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "causal_lm", "embedding"])
def test_a_mixture_is_the_same_on_three_replicas_and_across_a_stop(zoo, tmp_path, monkeypatch, caplog, task):
    settings = mixed(zoo, task, Data_eval_share=0.1, Optimizer_epsilon=1e-5)
    with caplog.at_level(logging.INFO, "trainer"):
        wanted = jobs.run(tmp_path / "plain", settings, Data_pack=False)
    if task == "classification":
        # Of 40 draws. The two rows that are held out are both of the small source.
        assert "classification-21.jsonl: 25.0% of the examples, 0.48 passes" in caplog.text
        assert "classification-3.jsonl: 75.0% of the examples, 30.00 passes" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        Trap("step", 2, "SIGTERM").set(patch.setattr)
        jobs.run(tmp_path / "run", settings)
    with pytest.raises(UserError, match=r"Data.mixture was \[1, 3\]"):
        jobs.run(tmp_path / "run", settings, Data_mixture=dict.fromkeys(settings["Data_mixture"], 1))
    jobs.assert_same_run(
        assert_same_with({"Hardware_cpu_replicas": 3}, settings, wanted, tmp_path / "run"), wanted
    )


def job_on(zoo, tmp_path, *sources):
    paths = [
        each if isinstance(each, str) else write_jsonl(tmp_path / f"{place}.jsonl", each)
        for place, each in enumerate(sources)
    ]
    settings = zoo.job(
        Model_name=zoo.model("bert", "masked_lm"), Data_train=None, Data_mixture=dict.fromkeys(paths, 1)
    )
    return Job(jobs.config(settings), "train")


def test_the_classes_are_those_of_all_sources_matched_by_name(zoo, tmp_path):
    with_class_names([{"text": "w1 w2", "label": name} for name in ("red", "green")]).save_to_disk(
        tmp_path / "saved"
    )
    job = job_on(
        zoo,
        tmp_path,
        str(tmp_path / "saved"),
        [{"review": "w3 w4", "class": name} for name in ("blue", "red")],
    )
    labels = job.datasets.dataset("train").examples.column("examples/labels")
    assert [job.task.classes()[label] for label in labels] == ["red", "green", "blue", "red"]


def test_sources_that_disagree_are_refused(zoo, tmp_path):
    with pytest.raises(UserError, match="labels that are names, but .* labels that are numbers"):
        job_on(zoo, tmp_path, zoo.data(), [{"text": "w1 w2", "label": number} for number in (0, 1)])
    with pytest.raises(UserError, match="one text, but .* pairs of texts"):
        job_on(zoo, tmp_path, zoo.data(), zoo.data("pairs"))
    with pytest.raises(UserError, match="Set Data.train and Data.train_target to None"):
        jobs.run(tmp_path / "run", zoo.job(Data_mixture={zoo.data(): 1}))


@pytest.mark.slow
def test_a_source_may_be_in_memory(zoo, tmp_path):
    settings = mixed(zoo, "tagging")
    wanted = jobs.run(tmp_path / "files", settings)
    config = jobs.config(
        settings, Data_mixture={zoo.data("tagging"): 1, "few": 3}, Run_output_dir=str(tmp_path / "run")
    )
    trainer.run(config, data={"few": zoo.records("tagging", 3)})
    jobs.assert_same_run(jobs.Output(tmp_path / "run"), wanted, 0)
