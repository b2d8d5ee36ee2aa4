"""--mode=plan: the memory and layout of a training job, for a device that need not be here."""

import dataclasses
import logging
from typing import Any

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2

from trainer.config import Config, Hardware
from trainer.data.batching.layout import Widths
from trainer.data.split import Split
from trainer.engine.step import Step
from trainer.engine.train_step import TrainStep
from trainer.errors import UserError, suggestion
from trainer.jobs.connect import connect_job, job_range_need
from trainer.jobs.job import Job
from trainer.jobs.placement import plan_model
from trainer.jobs.reward_models import planned_reward_bytes
from trainer.jobs.session import Session
from trainer.jobs.summary import sharding_line
from trainer.kernels import ATTENTION, LEAST_CAPABILITY
from trainer.monitoring import console
from trainer.monitoring.metrics_writer import FORMAT, json_line
from trainer.outputs.manifest import Manifest
from trainer.outputs.workspace import claimed_folder
from trainer.planning.host_memory import host_bytes
from trainer.planning.kernels.check import KernelSupport, unsupported_reason
from trainer.planning.memory import GIB
from trainer.planning.planner import Plan, Target, row_widths, with_rollout_tokens
from trainer.runtime import catalogue
from trainer.runtime.devices import Runtime
from trainer.runtime.precision import Precision, choose_precision
from trainer.storage import output_names as names
from trainer.tasks.parts import Batching, get_part

logger = logging.getLogger("trainer")


def _describe_absent_target(config: Config) -> tuple[Target, Precision]:
    hardware = config.hardware
    name = catalogue.known_name(hardware.device or "")
    if hardware.device and not name and not hardware.memory_gb:
        hint = suggestion(hardware.device, catalogue.DEVICES)
        raise UserError(
            f"Hardware.device is {hardware.device!r}, which is not known. {hint} Or set Hardware.memory_gb."
        )
    kind = catalogue.DEVICES[name].kind if name else "TPU" if hardware.strategy == "tpu" else "GPU"
    memory = hardware.memory_gb or catalogue.DEVICES[str(name)].usable_gib
    # A GPU with no name is taken to be recent enough for bfloat16 and for our kernels.
    capability = catalogue.DEVICES[name].capability if name else LEAST_CAPABILITY
    precision = choose_precision(hardware, kind, capability, job_range_need(config, "plan"))
    title = name or hardware.device or f"a {memory:g} GiB {kind}"
    # An absent GPU is taken to pass the start-up check.
    reason = unsupported_reason(hardware, precision.name, {capability} if kind == "GPU" else set())
    support = KernelSupport(capability, reason)
    replicas = hardware.cpu_replicas or 1
    return Target(kind, title, replicas, precision.name, int(memory * GIB), support), precision


def _with_asked_devices(target: Target, hardware: Hardware) -> Target:
    """The target with the numbers of devices that the settings ask for, in all and to a host."""
    replicas = hardware.devices or target.replicas
    usual = Target.devices_per_host if hardware.devices else target.devices_per_host
    # One process drives all of a TPU's chips, even in a pod, and its host saves for them all.
    per_host = replicas if target.kind == "TPU" else min(replicas, hardware.devices_per_host or usual)
    return dataclasses.replace(target, replicas=replicas, devices_per_host=per_host)


def _choose_widths(job: Job) -> Widths:
    """Full rows where Data.max_length is set or there is no data, so that the plan holds for any file."""
    data = job.config.data
    task = job.task
    if data.train and not data.max_length:
        return row_widths(task, job.datasets.dataset("train"))
    widths = {"tokens": get_part(task, Batching).texts_per_example * task.encoder.max_length}
    widths = with_rollout_tokens(task, widths)
    spec = job.architecture.spec
    if spec.decoder and spec.decoder_start_token_id is None:
        widths["targets"] = data.max_target_length or task.encoder.max_length
    return widths


def _measure_working_bytes(train_step: TrainStep, step: Step) -> int:
    """The memory that XLA assigns to the gradient program, beyond its arguments. Nothing is run."""
    function = tf.function(
        lambda micro_batch: list(train_step.compute_gradients(micro_batch)[0].values()),
        jit_compile=True,
        autograph=False,
    )
    micro_batch = tf.nest.map_structure(tf.constant, step.micro_batch(0, 0))
    compiled = function.experimental_get_compiler_ir(micro_batch)(stage="optimized_hlo_proto_serialized")
    allocations = hlo_pb2.HloProto.FromString(compiled).buffer_assignment.buffer_allocations
    return sum(each.size for each in allocations if not each.is_entry_computation_parameter)


def _plan_by_compiler(config: Config, runtime: Runtime) -> tuple[Plan, Widths, int]:
    """Training's own plan, and its peak on the largest sampled step as this device's compiler lays it out."""
    job = Job(config, "train")
    session = Session(job, runtime, job.datasets.for_training()[0], samples=False)
    batches = map(session.loader.load_batch, range(1, len(session.loader.sample) + 1))
    largest = max(batches, key=lambda batch: batch.arrays["tokens/ids"][0, 0].size)
    held = sum(each.size * each.dtype.size for each in session.model.held)
    plan = session.plan
    second_gradients = plan.footprint.gradients - sum(4 * each.size for each in session.model.trained)
    with tf.device(runtime.strategy.extended.worker_devices[0]):
        working = _measure_working_bytes(session.train_step, session.make_step(largest))
    outside_program = plan.footprint.moments + second_gradients + plan.footprint.workspace
    return plan, session.planner.widths, held + outside_program + working


def run(config: Config) -> dict[str, Any]:
    if config.run.output_dir:
        Manifest(config).refuse_for_mode("plan")
    hardware = config.hardware
    runtime = None if hardware.device or hardware.memory_gb else connect_job(config, "plan")
    if runtime:
        target = Target.of(runtime, config)
        precision = Precision(runtime.precision, runtime.precision_reason)
    else:
        target, precision = _describe_absent_target(config)
    target = _with_asked_devices(target, hardware)
    job = Job(config, "train", with_weights=False)
    widths = _choose_widths(job)
    reserved = planned_reward_bytes(job, target)
    free = dataclasses.replace(target, memory_bytes=target.memory_bytes - reserved)
    planner, choice = plan_model(job, job.task, Split("train", ""), widths, free)
    model = planner.model
    plan = planner.plan()
    peak = plan.footprint.total
    method = "formula"
    is_here = runtime and (runtime.kind, runtime.workers, runtime.replicas) == ("GPU", 1, target.replicas)
    if runtime and is_here and plan.xla and plan.sharding == "none" and config.data.has_training_data:
        plan, widths, peak = _plan_by_compiler(config, runtime)
        method = "compiler"
    peak += reserved
    parts = dataclasses.asdict(plan.footprint) | ({"reward_models": reserved} if reserved else {})
    result = {
        "format": FORMAT,
        "micro_batch_size": plan.micro_batch_size,
        "accumulation_steps": -(-planner.replica_batch_size // plan.micro_batch_size),
        "peak_bytes": peak,
        "method": method,
        "recompute": plan.recompute,
        "sharding": plan.sharding,
        "host_bytes": host_bytes(planner, plan.sharding),
        "devices_per_host": target.devices_per_host,
        "fused_attention": ATTENTION in plan.kernels,
        "kernels": list(plan.kernels),
        "bytes": parts,
        "parameters": sum(parameter.size for parameter in model.parameters.values()),
        "row_lengths": widths,
        "device": target.name,
        "memory_bytes": target.memory_bytes,
        "replicas": target.replicas,
        "precision": target.precision,
    }
    logger.info(
        "%s, %s parameters, on %s in %s",
        job.source.name,
        f"{result['parameters']:,}",
        target.name,
        f"{precision.name}: {precision.reason}" if precision.reason else precision.name,
    )
    sizes: dict[str, Any] = parts | {
        f"peak, by {method}": peak,
        "available": target.memory_bytes,
        "host memory": result["host_bytes"],
    }
    console.show_table([["", "GiB"], *([name, f"{size / GIB:.2f}"] for name, size in sizes.items())])
    logger.info(
        f"Batch {plan.batch_size} = {target.replicas} replica(s) x {result['accumulation_steps']} "
        f"micro-batch(es) of up to {plan.micro_batch_size} rows of "
        f"{' + '.join(map(str, widths.values()))} tokens, recomputation {'on' if plan.recompute else 'off'}."
    )
    for text in sharding_line(planner, plan).values():
        logger.info("Sharding: %s", text.replace("\n", "; "))
    logger.info("Kernels: %s", choice.describe())
    if config.run.output_dir:
        folder = claimed_folder(config, "plan")
        with folder, Manifest(config).writing(names.PLAN, folder.local) as file:
            file.write_text(json_line(result, indent=2), encoding="utf-8", errors="replace")
    return result
