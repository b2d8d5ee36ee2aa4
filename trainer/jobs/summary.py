"""The start-up summary: what will run, on what, and how the data was read."""

import numpy as np

from trainer.data.batching.order import MixedOrder
from trainer.data.dataset import Dataset, count_seen_in_training
from trainer.engine.data_loader import DataLoader
from trainer.engine.rollouts import RolloutSource
from trainer.jobs.job import Job
from trainer.jobs.placement import PlacedModel
from trainer.jobs.session import Session
from trainer.models.transformer import Transformer
from trainer.planning.host_memory import host_bytes
from trainer.planning.memory import GIB
from trainer.planning.planner import Plan, Planner
from trainer.runtime.devices import Runtime
from trainer.tasks.parts import Batching, PretrainedHead, get_part


def layout_status(runtime: Runtime, plan: Plan) -> dict[str, object]:
    return {
        "strategy": runtime.name,
        "replicas": runtime.replicas,
        "precision": runtime.precision,
        "packed": plan.packed,
        "recompute": plan.recompute,
        "sharding": plan.sharding,
        "kernels": list(plan.kernels),
        "micro_batch_size": plan.micro_batch_size,
    }


def sharding_line(planner: Planner, plan: Plan) -> dict[str, str]:
    """The summary's line on sharding. One device has none, unless the user has asked for a level."""
    if plan.replicas == 1 and planner.config.hardware.sharding in ("auto", "none"):
        return {}
    text = planner.describe_sharding(plan)
    if plan.sharding != "none" and planner.training:
        needed = host_bytes(planner, plan.sharding) / GIB
        text += f"\nsaving, resuming and exporting need {needed:.1f} GiB of host memory"
    return {"Sharding": text}


def _describe_devices(runtime: Runtime, plan: Plan) -> str:
    scaling = " with loss scaling" if runtime.precision == "float16" else ""
    hosts = f" on {runtime.workers} hosts" if runtime.workers > 1 else ""
    compiler = "XLA" if plan.xla else "oneDNN" if runtime.kind == "CPU" else "no XLA"
    devices = f"{runtime.replicas} x {runtime.device_name}{hosts} ({runtime.name})"
    reason = f"\n{runtime.precision}: {runtime.precision_reason}" if runtime.precision_reason else ""
    return f"{devices}, {runtime.precision}{scaling}, {compiler}{reason}"


def _describe_model(job: Job, model: Transformer) -> str:
    total = sum(parameter.size for parameter in model.parameters.values())
    trained = f", {sum(parameter.size for parameter in model.trained):,} trained" if job.training else ""
    adapter = f" with {job.adapter.name}" if job.adapter else ""
    text = f"{job.source.name}{adapter} as {job.architecture.class_name}, {total:,} parameters{trained}"
    if quantization := model.tuning.quantization:
        quantized = sum(parameter.size for parameter in model.parameters.values() if parameter.packed)
        text += f", {quantized:,} in 4 bits ({quantization.format.name.upper()})"
    return text


def _describe_first_example(job: Job, dataset: Dataset) -> str:
    """Decoded from the token cache, so that it shows what the model gets, mistakes included."""
    task = job.task
    batching = get_part(task, Batching)
    first = dataset.examples.take(np.arange(min(batching.examples_per_record, len(dataset.examples))))
    examples = list(batching.collate(first, dataset.split, 0).one_by_one())
    of_first_record = [
        each for each in examples if each.get("examples/record") == examples[0].get("examples/record")
    ]
    return "\n".join(map(task.describe_example, of_first_record))


def _describe_mixture(session: Session, order: MixedOrder) -> str:
    drawn = order.drawn_by(session.total_steps)
    return "\n".join(
        f"{source.split.path}: {given / sum(drawn):.1%} of the examples, {given / count:,.2f} passes"
        for source, given, count in zip(session.train.sources, drawn, order.counts, strict=True)
    )


def _describe_batches(loader: DataLoader) -> str:
    plan = loader.plan
    typical, share = loader.typical_step()
    widths = " + ".join(map(str, typical.shape.widths.values()))
    return (
        f"{plan.batch_size} examples, {'packed' if loader.layout.limits.packed else 'unpacked'}: typically "
        f"{plan.replicas} replica(s) x {typical.used_micro_batches} micro-batch(es) x "
        f"{typical.shape.rows} rows of {widths} tokens; {share:.0%} real tokens"
    )


def _rollout_lines(rollouts: RolloutSource | None) -> dict[str, str]:
    if rollouts is None:
        return {}
    task = rollouts.task
    plan = rollouts.sampler.plan
    return {
        "Batch": f"{plan.batch_size} prompts x {task.group_size} completions of up to "
        f"{task.max_rollout_tokens} tokens, sampled up to {plan.micro_batch_size} at once on each device",
        "Reward": task.describe_rewards(),
    }


def describe_inference(placed: PlacedModel, loader: DataLoader) -> dict[str, str]:
    return {
        "Model": _describe_model(placed.job, placed.model),
        "Devices": _describe_devices(placed.runtime, placed.plan),
        "Data": loader.dataset.describe(),
        "Example": _describe_first_example(placed.job, loader.dataset),
        "Batch": _describe_batches(loader),
        "Kernels": placed.kernel_choice.describe(),
        **sharding_line(placed.planner, placed.plan),
    }


def describe_training(session: Session) -> dict[str, str]:
    job = session.job
    plan = session.plan
    optimizer = session.config.optimizer
    summary = {"Model": _describe_model(job, session.model)}
    if session.weights.new and job.source.tensors:
        summary["Model"] += "\nnewly initialised: " + ", ".join(session.weights.new_modules())
    if job.frozen:
        role = "runs in each step" if job.teacher else "has scored the data once"
        summary["Frozen"] = f"{job.frozen.source.name}, which {role}"
    summary |= {"Devices": _describe_devices(session.runtime, plan), "Train": session.train.describe()}
    if isinstance(session.loader.order, MixedOrder):
        summary["Mixture"] = _describe_mixture(session, session.loader.order)
    summary["Example"] = "\n".join(
        _describe_first_example(job, each) for each in session.train.sources or [session.train]
    )
    if labels := get_part(job.task, PretrainedHead).describe_labels():
        summary["Labels"] = labels
    if session.evaluation:
        summary["Eval"] = session.evaluation.describe()
        if seen := count_seen_in_training(session.train, session.evaluation):
            summary["Eval"] += f", {seen:,} with a text that is also in training"
    epochs = session.total_steps / session.loader.order.steps_per_epoch
    return summary | {
        "Batch": _describe_batches(session.loader),
        **_rollout_lines(session.rollouts),
        "Kernels": session.kernel_choice.describe(),
        **sharding_line(session.planner, plan),
        "Memory": f"at most {plan.micro_batch_size} rows at once, "
        f"gradient checkpointing {'on' if plan.recompute else 'off'}: "
        f"about {plan.footprint.total / GIB:.1f} of {session.planner.target.memory_bytes / GIB:.1f} GiB",
        "Steps": f"{session.total_steps:,} ({epochs:.3g} epochs), "
        f"{optimizer.name} at {optimizer.learning_rate:g}, {optimizer.schedule} schedule",
    }
