"""The programs that XLA compiles for a training step, and the memory that it assigns them."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from trainer.engine.feeds import Feed, stacked
from trainer.engine.session import Session
from trainer.engine.step import micro_batch


def programs(session: Session, feed: Feed) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """The step's own two functions, each with arguments: for one micro-batch of `feed`, and the update."""
    arrays = stacked([feed], [session.learning_rate(feed.step)], session.config.run.seed)
    first = {name: array[0] if name.startswith("step/") else array[0, 0] for name, array in arrays.items()}
    batch = {name: tf.constant(array) for name, array in micro_batch(first, 0).items()}
    gradients = [tf.zeros(weight.shape) for weight in session.updater.weights.values()]
    functions = {
        "gradients": (session.step.gradients_of, (batch,)),
        "update": (session.updater.apply, (gradients, batch["step/learning_rate"])),
    }
    return {
        name: (tf.function(function, jit_compile=True, autograph=False), arguments)
        for name, (function, arguments) in functions.items()
    }


def buffers(function: Any, arguments: tuple[Any, ...]) -> list[Any]:
    """What the present device's compiler allocates for a function. Nothing is run."""
    compiled = function.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo_proto_serialized")
    return list(hlo_pb2.HloProto.FromString(compiled).buffer_assignment.buffer_allocations)


def working_bytes(session: Session, feed: Feed) -> int:
    """The gradient program's memory beyond its arguments: casts, activations and the gradients."""
    allocations = buffers(*programs(session, feed)["gradients"])
    return sum(each.size for each in allocations if not each.is_entry_computation_parameter)
