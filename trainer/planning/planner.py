"""Chooses the layout: micro-batch size, recomputation, sharding and shapes. None changes the update."""

import bisect
import copy
from dataclasses import dataclass, replace

from trainer.config import Config
from trainer.data.batching.layout import Shapes, Widths, pad_to_8, widest
from trainer.data.dataset import Dataset
from trainer.data.split import Split
from trainer.errors import UserError
from trainer.models.batch import GenerationSlots
from trainer.models.transformer import Transformer
from trainer.parallel.levels import allowed_levels, why_no_choice
from trainer.planning.activations import MicroBatch
from trainer.planning.kernels.check import KernelSupport
from trainer.planning.kernels.choice import agree_on_kernel_support
from trainer.planning.memory import GIB, Footprint, footprint
from trainer.runtime import machine
from trainer.runtime.devices import Runtime
from trainer.tasks.base import Task
from trainer.tasks.language import GeneratingTask
from trainer.tasks.parts import Batching, GradCache, get_part
from trainer.tasks.rollouts import ROLLOUT_SPLIT, Rollouts

TPU_STEPS_PER_CALL = 10
# On a CPU, larger micro-batches only fall out of the caches.
CPU_TOKENS = 4096
_PREFILLS_TO_FILL = 4  # A prefill waits for its slots, so up to a quarter of them may stand idle.
MOST_DEVICES = 4096  # the most that an error message advises


@dataclass(frozen=True)
class Target:
    """The devices to plan for, which need not be present."""

    kind: str
    name: str
    replicas: int
    precision: str
    memory_bytes: int
    kernel_support: KernelSupport = KernelSupport()
    devices_per_host: int = 8  # at most

    @classmethod
    def of(cls, runtime: Runtime, config: Config) -> "Target":
        """Every worker must call it."""
        if config.hardware.memory_gb:
            memory = int(config.hardware.memory_gb * GIB)
        else:
            own = runtime.memory_bytes or machine.usable_memory() * runtime.workers // runtime.replicas
            memory = min(runtime.hosts.all_gather(own))
        support = agree_on_kernel_support(config.hardware, runtime)
        devices = (runtime.kind, runtime.device_name, runtime.replicas)
        return cls(*devices, runtime.precision, memory, support, len(runtime.local_replicas))


@dataclass(frozen=True)
class Plan:
    batch_size: int
    replicas: int
    micro_batch_size: int
    recompute: bool
    packed: bool
    shapes: Shapes
    xla: bool
    steps_per_call: int
    footprint: Footprint
    kernels: tuple[str, ...] = ()
    sharding: str = "none"
    prefill_rows: int = 0  # above 0 under continuous batching, where `micro_batch_size` counts its slots

    @property
    def traces_each_shape(self) -> bool:
        """XLA compiles each shape anyway. Without it, one graph serves them all."""
        return self.shapes != "exact"

    @property
    def generation_slots(self) -> GenerationSlots | None:
        return GenerationSlots(self.micro_batch_size, self.prefill_rows) if self.prefill_rows else None


def packs(config: Config) -> bool:
    """A user's Keras model takes no segment ids, so it could not keep packed examples apart."""
    return config.data.pack and not config.model.keras_model


def with_rollout_tokens(task: Task, prompt_widths: Widths) -> Widths:
    """The widths of training rows, which are wider than the token cache's if the model adds to them."""
    if not isinstance(task, Rollouts):
        return prompt_widths
    longest = prompt_widths["tokens"] + task.max_rollout_tokens
    return {"tokens": pad_to_8(min(longest, task.encoder.spec.body.max_length or longest))}


def row_widths(task: Task, dataset: Dataset) -> Widths:
    packed = packs(task.config) and get_part(task, Batching).packs(dataset.split)
    widths = widest(dataset.examples, packed, task.encoder.max_length)
    if dataset.corpus:
        return {"tokens": max(widths["tokens"], row_widths(task, dataset.corpus)["tokens"])}
    return with_rollout_tokens(task, widths) if dataset.split.name == "train" else widths


@dataclass(eq=False)
class Planner:
    task: Task
    model: Transformer
    split: Split
    widths: Widths
    target: Target
    kernels: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.config = self.task.config
        self.training = self.split.name == "train"
        target = self.target
        examples_per_record = get_part(self.task, Batching).examples_per_record
        if self.split.name in ("train", ROLLOUT_SPLIT):
            examples_per_record *= get_part(self.task, Rollouts).group_size
        task = self.task
        self.generation = task.generation_for(self.split) if isinstance(task, GeneratingTask) else None
        self.most_examples = self.config.training.batch_size * examples_per_record
        self.replica_batch_size = -(-self.most_examples // target.replicas)
        self.recompute = self.config.model.recompute if self.training else False  # None leaves it to us
        self.xla = target.kind != "CPU" if self.config.hardware.xla is None else self.config.hardware.xla
        self.sharding = "none"
        self.levels = allowed_levels(self.config, target.replicas, self.training)

    @property
    def keeps_shapes(self) -> bool:
        """Adafactor needs whole matrices, and a TPU would tile each anew as it was cut from a buffer."""
        return self.target.kind == "TPU" or (self.training and self.config.optimizer.name == "adafactor")

    @property
    def has_one_shape(self) -> bool:
        return self.target.kind == "TPU" or bool(self.config.hardware.static_shapes)

    def with_sharding(self, sharding: str, replicas: int | None = None) -> "Planner":
        """The planner for a level of sharding, and perhaps for another number of devices."""
        planner = copy.copy(self)
        planner.sharding = sharding
        if sharding == "full":  # a block's activations would keep its gathered weights alive
            planner.recompute = self.training
        if replicas:
            planner.target = replace(self.target, replicas=replicas)
            planner.replica_batch_size = -(-self.most_examples // replicas)
        return planner

    def _count_prefill_rows(self, slots: int) -> int:
        """0 if batching is not continuous. Beams keep their slots, and a loss takes all rows at once."""
        if not self.generation or self.generation.beams > 1 or self.split.labelled:
            return 0
        is_rollout = self.split.name == ROLLOUT_SPLIT
        samples = get_part(self.task, Rollouts).group_size // self.target.replicas if is_rollout else 1
        return -(-slots // (_PREFILLS_TO_FILL * max(1, samples)))

    def footprint(self, rows: int, recompute: bool) -> Footprint:
        length = self.widths["tokens"]
        labels = get_part(self.task, Batching).max_label_positions(self.split, length, 1)
        grad_cache = get_part(self.task, GradCache)
        accumulates = rows < self.replica_batch_size
        batch = MicroBatch(
            rows=rows,
            length=length,
            target_length=self.widths.get("targets", 0),
            label_share=min(1, labels / length),
            recompute=recompute,
            kernels=self.kernels,
            second_gradients=accumulates or (self.target.replicas > 1 and self.sharding == "none"),
            sharding=self.sharding,
            replicas=self.target.replicas,
            compiled=self.xla,
            on_gpu=self.target.kind == "GPU",
            keeps_shapes=self.keeps_shapes,
            one_shape=self.has_one_shape,
            contrastive_bytes=grad_cache.contrastive_bytes(self.model.hidden_size) if self.training else 0,
            generation=self.generation,
            prefill_rows=self._count_prefill_rows(rows),
        )
        return footprint(self.model, self.config.optimizer if self.training else None, batch)

    def max_rows(self, recompute: bool, most: int) -> int:
        """The most rows, up to `most`, that fit; 0 if one does not."""

        def needed(rows: int) -> int:
            return self.footprint(rows, recompute).total

        if needed(most) <= self.target.memory_bytes:  # Without accumulation, one set of gradients will do.
            return most
        return bisect.bisect_right(range(1, most), self.target.memory_bytes, key=needed)

    def _fit_rows(self) -> tuple[int, int, bool]:
        """The most rows that fit, the fewest that will do, and whether to recompute."""
        wanted = self.config.training.micro_batch_size
        most = min(wanted or self.replica_batch_size, self.replica_batch_size)
        if self.target.kind == "CPU" and not wanted and not self._count_prefill_rows(most):
            most = min(most, max(1, CPU_TOKENS // self.widths["tokens"]))
        least = most if wanted else 1
        recompute = self.recompute
        if recompute is None:
            recompute = self.max_rows(False, most) < least
        return self.max_rows(recompute, most), least, recompute

    def plan(self) -> Plan:
        for level in self.levels:
            planner = self.with_sharding(level)
            rows, least, recompute = planner._fit_rows()
            if rows >= least:
                return planner._make_plan(rows, recompute)
        if not self.config.training.micro_batch_size or self.config.hardware.memory_gb:
            raise UserError(planner._explain_too_large(least, recompute))
        return planner._make_plan(least, recompute)  # The user's choice overrides the estimate.

    def describe_sharding(self, plan: Plan) -> str:
        """The level, and the reason for it."""
        if len(self.levels) == 1:
            reason = why_no_choice(self.config, self.target.replicas, self.training)
        elif plan.sharding == "none":
            reason = "the whole model fits on each device"
        else:
            lower = self.with_sharding(self.levels[self.levels.index(plan.sharding) - 1])
            _, least, recompute = lower._fit_rows()
            needed = lower.footprint(least, recompute).total
            reason = f'"{lower.sharding}" would need {needed / GIB:.3g} GiB on each device'
        always = "; this level always recomputes" if plan.sharding == "full" and self.training else ""
        return f"{plan.sharding} ({reason}{always})"

    def _make_plan(self, rows: int, recompute: bool) -> Plan:
        config = self.config
        target = self.target
        hardware = config.hardware
        on_tpu = target.kind == "TPU"
        if on_tpu and False in (hardware.xla, hardware.static_shapes):
            raise UserError(
                "A TPU needs XLA and static shapes. Leave Hardware.xla and static_shapes at None."
            )
        samples = isinstance(self.task, Rollouts)
        steps_per_call = config.training.steps_per_call or (
            TPU_STEPS_PER_CALL if on_tpu and not samples else 1
        )
        if steps_per_call > 1 and samples:
            raise UserError(
                "This task samples from the model before each step. Unset Training.steps_per_call."
            )
        if steps_per_call > 1 and not self.has_one_shape:
            raise UserError(
                "Training.steps_per_call above 1 needs one shape. Set Hardware.static_shapes=True."
            )
        return Plan(
            batch_size=config.training.batch_size,
            replicas=target.replicas,
            micro_batch_size=rows,
            recompute=recompute,
            packed=packs(config),
            shapes="one" if self.has_one_shape else "few" if self.xla else "exact",
            xla=self.xla,
            steps_per_call=steps_per_call,
            footprint=self.footprint(rows, recompute),
            kernels=self.kernels,
            sharding=self.sharding,
            prefill_rows=self._count_prefill_rows(rows),
        )

    def plan_exactly(self, sharding: str, rows: int, recompute: bool) -> Plan:
        """The plan with these choices, whether or not the estimate says that it fits."""
        return self.with_sharding(sharding)._make_plan(rows, recompute)

    def plan_smaller(self, plan: Plan, rows_in_use: int) -> Plan:
        """The next plan after a device ran out of memory. With no rows in use, the state did not fit."""
        planner = self.with_sharding(plan.sharding)
        rows = min(plan.micro_batch_size, rows_in_use)
        if rows > 1:
            return planner._make_plan(rows // 2, plan.recompute)
        if rows and not plan.recompute and planner.recompute is None:
            return planner._make_plan(1, True)
        if plan.sharding == self.levels[-1]:
            raise UserError(f"The device ran out of memory. {planner._explain_too_large(1, plan.recompute)}")
        planner = self.with_sharding(self.levels[self.levels.index(plan.sharding) + 1])
        rows, _, recompute = planner._fit_rows()
        return planner._make_plan(max(rows, 1), recompute)

    def fewest_devices(self) -> int | None:
        """The fewest devices on which the job fits with FSDP, or None if no number will do."""

        def fits(replicas: int) -> bool:
            rows, least, _ = self.with_sharding("full", replicas)._fit_rows()
            return rows >= least

        counts = range(2, MOST_DEVICES + 1)
        index = bisect.bisect_left(counts, True, key=fits)
        return counts[index] if index < len(counts) else None

    def _advise_on_devices(self) -> str:
        devices = self.fewest_devices()
        if devices is None:
            return "More devices would not be enough."
        settings = []
        if self.training and self.config.optimizer.name == "adafactor":
            settings.append('Optimizer.name="adamw"')
        if self.config.hardware.sharding in ("none", "optimizer"):
            settings.append('Hardware.sharding="auto"')
        if devices <= self.target.replicas:  # Then the estimate was too low, or a setting is in the way.
            if self.sharding == "full":
                return "More devices would each hold less."
            settings = [each for each in settings if "adamw" in each] + ['Hardware.sharding="full"']
            return f"It should fit on these devices with {' and '.join(settings)}."
        return f"{devices} such devices would do{' with ' if settings else ''}{' and '.join(settings)}."

    def _explain_too_large(self, rows: int, recompute: bool) -> str:
        config = self.config
        needed = self.footprint(rows, recompute)
        is_sharded = self.sharding != "none"
        level = f' with sharding "{self.sharding}" over {self.target.replicas} devices' if is_sharded else ""
        has_adafactor = config.optimizer.name == "adafactor"
        remedies = {
            "a lower Training.micro_batch_size, or None": rows > 1,
            "Model.recompute=True": self.training and not recompute,
            "Model.lora_rank=16": self.training and not config.model.uses_lora,
            'Optimizer.name="adafactor"': self.training and not has_adafactor and not is_sharded,
            "Model.trainable_layers": self.training and config.model.trainable_layers is None,
            'Hardware.precision="bfloat16"': self.target.precision == "float32",
            "a lower Data.max_length": True,
        }
        parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in vars(needed).items())
        return (
            f"{'One row' if rows == 1 else f'A micro-batch of {rows} rows'} of "
            f"{self.widths['tokens']} tokens needs about {needed.total / GIB:.2f} GiB{level} ({parts}), and "
            f"{self.target.name} has {self.target.memory_bytes / GIB:.2f} GiB. "
            f"{self._advise_on_devices()} "
            f"These would help: {'; '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )
