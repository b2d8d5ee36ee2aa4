"""The layouts that --mode=check runs, from the reference's to the planned one, a feature at a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import tensorflow as tf

from trainer.config import Config
from trainer.data.dataset import Dataset
from trainer.jobs.job import Job
from trainer.jobs.placement import plan_model
from trainer.planning.planner import Plan, Planner, Target, row_widths
from trainer.runtime.devices import Runtime
from trainer.tasks.parts import Batching, get_part


@dataclass(frozen=True)
class Layout:
    """The defaults are the reference's."""

    device: str = "CPU"
    xla: bool = False
    static_shapes: bool = False
    steps_per_call: int = 1
    packed: bool = False
    replicas: int = 1
    micro_batch_size: int | None = None  # None takes a replica's rows at once
    recompute: bool = False
    sharding: str = "none"
    precision: str = "float32"
    kernels: tuple[str, ...] = ()

    @classmethod
    def from_plan(cls, plan: Plan, planner: Planner) -> "Layout":
        return cls(
            device=planner.target.kind,
            xla=plan.xla,
            static_shapes=plan.shapes == "one",
            steps_per_call=plan.steps_per_call,
            packed=plan.packed and get_part(planner.task, Batching).packs(planner.split),
            replicas=plan.replicas,
            micro_batch_size=plan.micro_batch_size,
            recompute=plan.recompute,
            sharding=plan.sharding,
            precision=planner.target.precision,
            kernels=plan.kernels,
        )


REFERENCE = Layout()

# Each feature's fields, in the order of switching on. Half precision comes late, so that all before
# it are held to float32's tolerances. Only the kernels need it.
FEATURES = {
    "device": ("device",),
    "XLA": ("xla",),
    "static shapes": ("static_shapes", "steps_per_call"),
    "packing": ("packed",),
    "replicas": ("replicas",),
    "accumulation": ("micro_batch_size",),
    "recomputation": ("recompute",),
    "sharding": ("sharding",),
    "precision": ("precision",),
    "kernels": ("kernels",),
}
# A TPU runs nothing without these, so they come on with the device.
_PART_OF_A_TPU = ("XLA", "static shapes", "replicas")


def plan_layout(job: Job, train: Dataset, runtime: Runtime) -> Layout:
    """The full model's layout, since a few layers would need no sharding. Every worker must call it."""
    target = Target.of(runtime, job.config)
    planner, _ = plan_model(job, job.task, train.split, row_widths(job.task, train), target)
    return Layout.from_plan(planner.plan(), planner)


def switch_on_features(planned: Layout) -> Iterator[tuple[tuple[str, ...], Layout]]:
    """Each stage's new features and its layout. The last layout is the planned one."""
    groups: list[tuple[str, ...]] = [(feature,) for feature in FEATURES]
    if planned.device == "TPU":
        others = [group for group in groups[1:] if group[0] not in _PART_OF_A_TPU]
        groups = [("device", *_PART_OF_A_TPU), *others]
    layout = REFERENCE
    for group in groups:
        used = tuple(feature for feature in group if uses_feature(planned, feature))
        if used:
            fields = {field: getattr(planned, field) for feature in used for field in FEATURES[feature]}
            layout = replace(layout, **fields)
            yield used, layout


def uses_feature(layout: Layout, feature: str) -> bool:
    return any(getattr(layout, field) != getattr(REFERENCE, field) for field in FEATURES[feature])


def configure_layout(config: Config, layout: Layout, most_rows: int) -> Config:
    """Settings that leave the planner no choice. `most_rows` is enough rows for a whole step."""
    settings = {
        "Hardware.xla": layout.xla,
        "Hardware.static_shapes": layout.static_shapes,
        "Hardware.sharding": layout.sharding,
        "Hardware.precision": layout.precision,
        "Hardware.kernels": "auto" if layout.kernels else "off",
        "Hardware.memory_gb": None,
        "Training.micro_batch_size": layout.micro_batch_size or most_rows,
        "Training.steps_per_call": layout.steps_per_call,
        "Model.recompute": layout.recompute,
        "Data.pack": layout.packed,
    }
    return config.with_parameters(settings)


def needs_all_devices(layout: Layout, runtime: Runtime) -> bool:
    return (layout.device, layout.replicas) == (runtime.kind, runtime.replicas)


@contextlib.contextmanager
def enter_runtime(layout: Layout, runtime: Runtime) -> Iterator[Runtime]:
    """The job's devices in the layout's precision, or one device of this process with no peers."""
    runtime = replace(runtime, precision=layout.precision)
    with contextlib.ExitStack() as stack:
        # Left on, this would round the factors of a float32 product, and it holds for the whole process.
        allow_rounding = tf.config.experimental.enable_tensor_float_32_execution
        stack.callback(allow_rounding, tf.config.experimental.tensor_float_32_execution_enabled())
        allow_rounding(layout.precision != "float32")
        if not needs_all_devices(layout, runtime):
            runtime = _keep_one_device(runtime, layout.device)
            # TensorFlow would otherwise put whatever names no device on a card, or on a pod's host.
            stack.enter_context(tf.device(runtime.host_device))
        yield runtime


def _keep_one_device(runtime: Runtime, kind: str) -> Runtime:
    # In a cluster a bare "CPU:0" may be another host's. The list begins with this process's devices.
    device = tf.config.list_logical_devices(kind)[0].name
    on_cpu = kind == "CPU"
    return replace(
        runtime,
        strategy=tf.distribute.OneDeviceStrategy(device),
        name="one_device",
        kind=kind,
        device_name="CPU" if on_cpu else runtime.device_name,
        replicas=1,
        workers=1,
        worker_index=0,
        memory_bytes=None if on_cpu else runtime.memory_bytes,
        host_device=device if on_cpu else None,
        pod=None,
    )
