"""The programs that XLA compiles for a training step, and the memory that it assigns them."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from trainer.engine.feeds import Feed, stacked
from trainer.engine.session import Session
from trainer.engine.step import micro_batch


def micro_batches(session: Session, feed: Feed) -> list[dict[str, tf.Tensor]]:
    """What the first replica's gradient program is called with during a step."""
    arrays = stacked([feed], [session.learning_rate(feed.step)], session.config.run.seed)
    first = {name: array[0] if name.startswith("step/") else array[0, 0] for name, array in arrays.items()}
    return [
        {name: tf.constant(array) for name, array in micro_batch(first, index).items()}
        for index in range(feed.placement.used_micro_batches)
    ]


def programs(session: Session, feed: Feed) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """The step's own two functions, each with arguments: for one micro-batch of `feed`, and the update."""
    batch = micro_batches(session, feed)[0]
    # The weights have the gradients' shapes, and reading them allocates nothing.
    gradients = [tf.convert_to_tensor(weight) for weight in session.updater.weights.values()]
    step: Any = session.step
    update = step.update.python_function  # a partial, whose keywords the IR call cannot bind
    functions = {
        "gradients": (step.gradients.python_function, (batch,)),
        "update": (lambda *arguments: update(*arguments), (gradients, batch["step/learning_rate"])),
    }
    return {
        name: (tf.function(function, jit_compile=True, autograph=False), arguments)
        for name, (function, arguments) in functions.items()
    }


def working_bytes(session: Session, feed: Feed) -> int:
    """What the present device's compiler gives the gradient program beyond its arguments. Nothing is run."""
    function, arguments = programs(session, feed)["gradients"]
    compiled = function.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo_proto_serialized")
    allocations = hlo_pb2.HloProto.FromString(compiled).buffer_assignment.buffer_allocations
    return sum(each.size for each in allocations if not each.is_entry_computation_parameter)
