"""The shipped reward functions, and the checks on what any function returns."""

import math

import numpy as np
import pytest

from trainer.errors import RewardError, UserError
from trainer.runtime.host_collectives import HostCollectives
from trainer.tasks.grpo.records import Row
from trainer.tasks.grpo.rewards import Completion, Rewards
from trainer.tasks.grpo.settings import GRPOSettings
from trainer.tasks.rollouts import TrainerProgress


def scores(reward, texts, answer=None, **options):
    rewards = Rewards(GRPOSettings(rewards=[reward], **options), max_new_tokens=10)
    rewards.connect(HostCollectives(rank=0, workers=1, timeout=1), {})
    completions = [
        Completion(Row("Why?", {"answer": answer}, f"row {number}"), [7] * len(text), text, False)
        for number, text in enumerate(texts, 1)
    ]
    return rewards.score(completions, TrainerProgress())[:, 0].tolist()


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (1200, ["It is $1,200.", "1200.0", r"\boxed{1200}", "3 or 1200"], ["1200 or 3", "-1200", "1,2", ""]),
        ("So 2 + 2 = 4.\n#### 4", ["4", "3-4", "x = 4."], ["-4", "0.4", "44", "four"]),
        (-0.5, ["-0.50", "−0.5", "It fell by -.5"], ["0.5", "-5"]),
        (1e-07, ["0.0000001"], ["7", "-7"]),
        (0.75, ["3/4", r"\frac{6}{8}", "75e-2"], ["4", "1/3/4", "3/0"]),
        ("-$1,200", ["-1200", r"-\$1{,}200", "-1.2E3"], ["$1200", "200", "9" * 5000]),
        (["3", "5"], ["3", "5"], ["4"]),
    ],
)
def test_the_final_number_is_compared_by_value(answer, right, wrong):
    assert scores("final_number", right + wrong, answer) == [1] * len(right) + [0] * len(wrong)


def test_the_other_shipped_rewards():
    assert scores("exact_match", [" Paris\n", "paris", "Paris."], "Paris") == [1, 0, 0]
    assert scores("exact_match", ["4", "4.0"], 4.0) == [1, 0]
    assert math.isnan(scores("exact_match", [""], None)[0])
    assert scores("pattern", ["<a>\n1</a>", "<a>"], pattern="<a>.*</a>") == [1, 0]
    assert scores("length", ["a", "abc", "abcde"], target_length=3) == [-0.2, 0, -0.2]


@pytest.mark.parametrize(
    ("answer", "message"), [("many", "holds no number"), ("", "is empty"), (None, "is empty")]
)
def test_an_answer_that_nothing_could_match_is_refused(answer, message):
    shipped = Rewards(GRPOSettings(rewards=["final_number"]), 10).shipped
    with pytest.raises(UserError, match=f"row 3: .*{message}"):
        shipped.check_row({"answer": answer}, "row 3")


def test_a_function_gets_only_the_keywords_that_it_takes_and_may_log_metrics():
    def counted(completions, log_metric):
        log_metric("count", len(completions))
        return [0] * len(completions)

    rewards = Rewards(GRPOSettings(rewards=[counted]), 10)
    rewards.connect(HostCollectives(rank=0, workers=1, timeout=1), {})
    for count in (1, 4):
        rewards.score([Completion(Row("Why?", {}, ""), [7], "a", False)] * count, TrainerProgress())
    assert rewards.pop_logged_metrics() == {"logged/count": 2.5}
    assert not rewards.pop_logged_metrics()


async def later(completions, **_):
    return np.array([len(each) for each in completions])


def test_a_function_may_be_async_and_return_any_kind_of_number():
    assert scores(later, ["a", "abc"]) == [1, 3]
    assert scores(lambda **_: (True, np.float32(2), np.bool_(False)), ["a", "b", "c"]) == [1, 2, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda completions, **_: [1 / len(each) for each in completions],
            "raised ZeroDivisionError for row 2",
        ),
        (lambda **_: exit(0), "raised SystemExit for row 1"),
        (lambda **_: [1.0], "gave 1 values for the 2 completions that start with row 1"),
        (lambda **_: 1.0, "gave 1.0 for the 2 completions"),
        (lambda **_: [1, math.nan], "gave nan for row 2"),
        (lambda **_: [math.inf, 1], "gave inf for row 1"),
        (lambda **_: [1, "1"], "gave '1' for row 2"),
    ],
)
def test_a_faulty_function_is_named_with_its_row(function, message):
    with pytest.raises(RewardError, match=f"The reward lambda {message}"):
        scores(function, ["a", ""])
