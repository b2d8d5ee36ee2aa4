"""Embedding tables, some of whose rows may train while the rest stay frozen."""

from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.layers.parameters import TOKEN_ROWS, Module, Scope, are_adapters_enabled
from trainer.tracing.functions import in_xla_context


def take_rows(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    # The reshape makes the gather's sparse gradient dense, which kernels and recomputation need.
    return tf.gather(tf.reshape(values, [-1, values.shape[-1]]), rows)


@dataclass(frozen=True)
class TrainedRows:
    """Trainable rows that replace some rows of a frozen embedding table, as PEFT's trainable tokens do."""

    ids: tuple[int, ...]
    values: tf.Tensor

    def put_into(self, table: tf.Tensor) -> tf.Tensor:
        """The result has the table's type. A GPU can scatter half precision only under XLA."""
        dtype = table.dtype if in_xla_context() else tf.float32
        indices = [[each] for each in self.ids]
        updated = tf.tensor_scatter_nd_update(tf.cast(table, dtype), indices, tf.cast(self.values, dtype))
        return tf.cast(updated, table.dtype)


class Embedding(Module):
    """Like torch.nn.Embedding. Its output is float32."""

    def __init__(self, scope: Scope, entries: int, width: int, std: float = 1.0) -> None:
        if scope.lora and scope.path in scope.lora.trained_tables:
            scope = replace(scope, lora=None)
        super().__init__(scope)
        self.weight = self.add_parameter("weight", (entries, width), std=scope.init_std or std)
        self.rows = None
        if scope.path in scope.token_rows and not self.weight.trains:
            shape = (len(scope.token_rows[scope.path]), width)
            self.rows = Module(scope.training(True)).add_parameter(TOKEN_ROWS, shape, adapter=True)

    def trained_rows(self) -> TrainedRows | None:
        """The rows are rounded to the table's dtype, so training starts from the frozen model's outputs."""
        if self.rows is None or not are_adapters_enabled():
            return None
        rounded = tf.cast(tf.convert_to_tensor(self.rows), self.weight.dtype)
        return TrainedRows(self.scope.token_rows[self.scope.path], tf.cast(rounded, tf.float32))

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        vectors = tf.cast(tf.gather(tf.convert_to_tensor(self.weight), ids), tf.float32)
        rows = self.trained_rows()
        if rows is None:
            return vectors
        # Gradients do not pass through frozen layers, so tied rows then learn only via the output head.
        values = rows.values if self.scope.trains else tf.stop_gradient(rows.values)
        matches = ids[..., None] == tf.constant(rows.ids, ids.dtype)
        indices = tf.argmax(tf.cast(matches, tf.float32), -1, output_type=tf.int32)
        return tf.where(tf.reduce_any(matches, -1, keepdims=True), take_rows(values, indices), vectors)
