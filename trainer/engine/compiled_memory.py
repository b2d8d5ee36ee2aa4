"""The memory that XLA assigns to a training step."""

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep


def working_bytes(train_step: TrainStep, step: Step) -> int:
    """What the present device's compiler gives the gradient program beyond its arguments. Nothing is run."""
    function = tf.function(
        lambda micro_batch: list(train_step.gradients_of(micro_batch)[0].values()),
        jit_compile=True,
        autograph=False,
    )
    micro_batch = tf.nest.map_structure(tf.constant, step.micro_batch(0, 0))
    compiled = function.experimental_get_compiler_ir(micro_batch)(stage="optimized_hlo_proto_serialized")
    allocations = hlo_pb2.HloProto.FromString(compiled).buffer_assignment.buffer_allocations
    return sum(each.size for each in allocations if not each.is_entry_computation_parameter)
