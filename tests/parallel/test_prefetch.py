"""What waits for what in a step under FSDP. The steps are only traced."""

import itertools

import pytest
import tensorflow as tf

from tests.support import jobs
from trainer.engine.replicas import run_on_first_replica
from trainer.tracing.functions import TracedFunction
from trainer.tracing.segments import SegmentedFunction
from trainer.tracing.subgraphs import dependencies, ops_in_order

pytestmark = pytest.mark.slow


def traced_pass(settings):
    """The ops of one micro-batch's forward and backward pass, each with all the ops that it waits for."""
    session = jobs.session(settings, Hardware_cpu_replicas=2, Hardware_sharding="full")
    gatherer = session.gatherer
    session.store.collectives.on_gpus = True
    micro_batch = jobs.micro_batches(session, session.loader.load_batch(1))[0]

    def gradients(root_buffers):
        return list(session.train_step.compute_gradients(micro_batch, root_buffers)[0].values())

    compute = SegmentedFunction(gradients) if gatherer.compiled else gradients
    graphs = []

    def on_replica():
        traced = TracedFunction(lambda: compute(gatherer.all_gather(gatherer.gathered)), ())
        graphs.append(traced.graph.graph)

    run_on_first_replica(session.runtime, on_replica, [()])
    awaited = {}
    for op in ops_in_order(graphs[0]):
        awaited[op] = set(dependencies(op)).union(*(awaited[each] for each in dependencies(op)))
    return awaited


def is_block_program(op):
    called = op.get_attr("f").name if op.type.endswith("PartitionedCall") else ""
    return called.startswith(("__inference__forward", "__inference__backward"))


def is_block_gather(op):
    return op.type == "CollectiveGatherV2" and op.get_attr("T") == tf.float64


@pytest.mark.parametrize(
    ("job", "blocks_by_pass"),
    [
        ({"Hardware_xla": True}, [3, 3]),
        ({"Model_trainable_layers": 2}, [3, 2]),
        ({"Distillation_teacher": "itself"}, [3, 3, 3]),
    ],
    ids=["compiled", "frozen layers", "teacher"],
)
def test_the_next_block_is_gathered_beside_this_one_and_no_sooner(zoo, job, blocks_by_pass):
    settings = zoo.job("causal_lm", Model_name=zoo.model("llama", "causal_lm", num_hidden_layers=3)) | job
    if "Distillation_teacher" in job:
        settings["Distillation_teacher"] = settings["Model_name"]
    awaited = traced_pass(settings)
    collectives = [op for op in awaited if op.type.startswith("Collective")]
    assert all(earlier in awaited[later] for earlier, later in itertools.pairwise(collectives))

    programs = list(filter(is_block_program, awaited))
    gathers = list(filter(is_block_gather, awaited))
    assert len(programs) == len(gathers) == sum(blocks_by_pass)
    starts_of_passes = set(itertools.accumulate(blocks_by_pass))
    for index, (program, next_gather) in enumerate(zip(programs, gathers[1:], strict=False)):
        assert gathers[index] in awaited[program]
        assert next_gather not in awaited[program]
        assert (program in awaited[next_gather]) == (index + 1 in starts_of_passes)
        if index + 1 not in starts_of_passes:
            assert next_gather.inputs[0].op in awaited[program]  # This gives the gather its head start.
    assert all(program in awaited[gather] for program, gather in zip(programs, gathers[2:], strict=False))


def test_alberts_one_block_is_gathered_once_for_each_pass(zoo):
    awaited = traced_pass(zoo.job(family="albert"))
    assert sum(map(is_block_program, awaited)) == 4
    assert sum(map(is_block_gather, awaited)) == 2
