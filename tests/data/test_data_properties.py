"""Seeded properties of ordering, the token cache and packing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer.data import cache
from trainer.data.batching import layout
from trainer.data.batching.order import Order, held_out
from trainer.data.examples import Examples

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@seeded
@given(st.integers(1, 5000), st.integers(5, 700), st.integers(0, 2**40), st.integers(0, 3))
def test_an_epoch_is_a_permutation_and_any_step_can_be_sought(count, batch_size, seed, epoch):
    order = Order(count, batch_size, seed)
    first = epoch * order.steps_per_epoch + 1
    steps = [order.examples(step) for step in range(first, first + order.steps_per_epoch)]
    assert sorted(np.concatenate(steps)) == list(range(count))
    assert all(len(step) == batch_size for step in steps[:-1])
    assert np.array_equal(Order(count, batch_size, seed).examples(first + len(steps) - 1), steps[-1])


def test_a_sorted_file_is_shuffled_evenly_and_anew_each_epoch():
    order = Order(10_000, 10_000, 0)
    first, second = order.examples(1), order.examples(2)
    for other in (np.arange(10_000), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.04


@seeded
@given(st.lists(st.integers(0, 5), min_size=20, max_size=300), st.sampled_from([0.1, 0.25, 0.5]))
def test_a_held_out_share_is_stratified_and_keeps_groups_whole(strata, share):
    strata = np.array(strata)
    held = held_out(np.repeat(np.arange(len(strata)), 2), np.repeat(strata, 2), share)
    assert np.array_equal(held[::2], held[1::2])
    for stratum in set(strata):
        members = held[::2][strata == stratum]
        assert abs(members.sum() - share * len(members)) < 1 and not members.all()


def examples_of(lengths):
    columns = {
        "tokens/ids": [1000 * row + np.arange(source) for row, (source, _) in enumerate(lengths)],
        "targets/ids": [-1000 * row - np.arange(target) for row, (_, target) in enumerate(lengths)],
        "examples/index": range(len(lengths)),
    }
    examples = Examples.of(columns)
    return examples.with_label_positions(
        examples["targets/ids"] % 2 == 0, -examples["targets/ids"], "targets"
    )


def layout_for(sample, batch_size, replicas=1, rows=1000, packed=True, shapes="exact", widest=64):
    widths = {stream: widest for stream in ("tokens", "targets") if stream in sample[0].lengths}
    limits = layout.Limits(
        batch_size, replicas, rows, packed, shapes, widths, 1, lambda positions, _: positions
    )
    return layout.Layout(limits, sample)


LENGTHS = st.lists(st.tuples(st.integers(1, 64), st.integers(1, 64)), min_size=1, max_size=40)


@seeded
@given(
    LENGTHS,
    LENGTHS,
    st.integers(1, 4),
    st.integers(1, 9),
    st.booleans(),
    st.sampled_from(["exact", "few", "one"]),
)
def test_every_token_is_placed_once_beside_its_own(lengths, sampled, replicas, rows, packed, shapes):
    examples = examples_of(lengths)
    placement = layout_for([examples_of(sampled)], 40, replicas, rows, packed, shapes).place(examples)
    arrays = {name: array.reshape(*array.shape[:2], -1) for name, array in placement.arrays().items()}
    assert placement.shape.rows <= rows and arrays["examples/real"].sum() == len(lengths)
    assert not arrays["examples/real"][:, placement.used_micro_batches :].any()
    for stream, sign in (("tokens", 1), ("targets", -1)):
        real = arrays[f"{stream}/examples"] >= 0
        assert sorted(arrays[f"{stream}/ids"][real]) == sorted(examples[f"{stream}/ids"])
        implied = 1000 * arrays[f"{stream}/examples"] + arrays[f"{stream}/positions"]
        assert np.array_equal(sign * arrays[f"{stream}/ids"][real], implied[real])
    for index in range(min(3, len(lengths))):  # source and target share one row
        found = [
            np.argwhere(placement.arrays()[f"{stream}/examples"] == index)[:, :3]
            for stream in ("tokens", "targets")
        ]
        assert len(np.unique(np.concatenate(found), axis=0)) == 1
    real, picks = arrays["examples/real"] > 0, arrays["picks/labels"] >= 0
    firsts = np.take_along_axis(arrays["tokens/ids"], arrays["examples/first"], -1)
    assert np.array_equal(firsts[real], 1000 * arrays["examples/index"][real])
    picked = np.take_along_axis(arrays["targets/ids"], arrays["picks/cells"], -1)
    assert np.array_equal(-picked[picks], arrays["picks/labels"][picks])
    assert picks.sum() == len(examples["picks/labels"]) and (np.diff(picks.astype(int)) <= 0).all()
    returned = placement.collect(
        {"tokens/copy": arrays["tokens/ids"], "examples/copy": arrays["examples/index"]}
    )
    assert np.array_equal(returned["tokens/copy"], examples["tokens/ids"])
    assert returned["examples/copy"].tolist() == list(range(len(lengths)))


@pytest.mark.parametrize(
    ("shapes", "packed", "most_shapes", "least_share"),
    [("few", True, 4, 0.8), ("few", False, 3, 0.1), ("one", True, 1, 0.5), ("exact", True, 60, 0.95)],
)
def test_200_batches_of_differing_lengths_take_few_shapes(shapes, packed, most_shapes, least_share):
    rng = np.random.default_rng(0)
    lengths = np.minimum(rng.lognormal(2.5, 0.7, (200, 32)).astype(int) + 2, 128)
    steps = [
        Examples.of({"tokens/ids": [[1] * n for n in step], "examples/index": range(32)}) for step in lengths
    ]
    placements = list(map(layout_for(steps[:48], 32, packed=packed, shapes=shapes, widest=128).place, steps))
    assert (
        len({(each.shape.rows, each.shape.widths["tokens"], each.shape.max_examples) for each in placements})
        <= most_shapes
    )
    assert lengths.sum() / sum(map(layout.computed_tokens, placements)) > least_share


@pytest.mark.parametrize("widest", [64, 128])
def test_a_step_a_little_larger_than_any_sampled_stays_one_micro_batch(widest):
    def make_step(length):
        return Examples.of({"tokens/ids": [[1] * length] * 32, "examples/index": range(32)})

    chosen = layout_for([make_step(16)], 32, rows=32, shapes="few", widest=widest)
    assert chosen.place(make_step(16)).shape.rows == 8
    assert chosen.place(make_step(16)).used_micro_batches == 1
    larger = Examples.of({"tokens/ids": [[1] * 16] * 31 + [[1] * 40], "examples/index": range(32)})
    assert chosen.place(larger).used_micro_batches == 1


def test_the_cache_returns_what_was_written_and_is_built_again_only_if_damaged(tmp_path):
    chunks, builds = [examples_of([(3, 1), (5, 4)]), examples_of([(2, 6)])], []

    def build(folder):
        builds.append(folder)
        return cache.write_examples(folder, chunks)

    for _ in range(2):
        taken = cache.TokenCache(*cache.cached(tmp_path / "tokens", "key", build)).take(np.array([2, 1]))
        assert taken["tokens/ids"].tolist() == [0, 1, 1000, 1001, 1002, 1003, 1004]
        assert taken.lengths["targets"].tolist() == [6, 4] and taken["examples/index"].tolist() == [2, 1]
    assert len(builds) == 1
    folder, _ = cache.cached(tmp_path / "tokens", "key", build)
    (folder / "tokens.ids").write_bytes(b"cut")
    assert len(cache.TokenCache(*cache.cached(tmp_path / "tokens", "key", build))) == 3 and len(builds) == 2
