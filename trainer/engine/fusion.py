"""Decides whether a job trains with cuDNN's fused attention. docs/accelerators.md has the rules."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from trainer.engine.datasets import Dataset
from trainer.engine.feeds import Feeder
from trainer.engine.fusion_check import PASSED, Trial
from trainer.engine.planning import Plan, Planner
from trainer.models.spec import ModelSpec
from trainer.runtime.devices import Runtime
from trainer.runtime.xla_flags import COMMAND_BUFFERS

logger = logging.getLogger("trainer")

CHECK = [sys.executable, "-m", "trainer.engine.fusion_check"]
CHECK_SECONDS = 240


def obstacle(planner: Planner) -> str | None:
    """Why this job cannot use the kernels, whatever its GPU."""
    hardware, stacks = planner.config.hardware, planner.model.spec.stacks
    drops = any(stack.block.attention_dropout for stack in stacks)
    reasons = {
        "it needs half precision": planner.target.precision == "float32",
        "it needs XLA": hardware.xla is False,
        "Model.keras_model brings its own attention": planner.config.model.keras_model,
        "this model learns an attention bias": any(stack.relative_buckets for stack in stacks),
        "it needs a head size that is a multiple of 8": any(stack.block.head_size % 8 for stack in stacks),
        "this model has attention dropout. Set Model.attention_dropout=0, or accept cuDNN's own masks "
        'with Hardware.fused_attention="with_dropout"': drops and hardware.fused_attention == "auto",
        f"its dropout needs {COMMAND_BUFFERS} in XLA_FLAGS before TensorFlow is imported": drops
        and COMMAND_BUFFERS not in os.environ.get("XLA_FLAGS", "").split(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def trials(spec: ModelSpec, feeder: Feeder, precision: str) -> list[Trial]:
    """Every kernel that the job's steps can call."""
    found = []
    for widths, counts in feeder.layout.menu:
        for stack, length in zip(spec.stacks, widths.values(), strict=True):
            block = stack.block
            sights = [(length, stack.causal, False)] + [
                (widths["tokens"], False, True)
            ] * block.cross_attention
            found += [
                Trial(
                    *(rows, block.heads, block.key_heads, length, keys, block.head_size),
                    causal=causal,
                    cross=cross,
                    packed=feeder.layout.limits.packed,
                    dropout=block.attention_dropout or 0.0,
                    dtype=precision,
                )
                for keys, causal, cross in sights
                for rows in counts
            ]
    return list(dict.fromkeys(found))


def failure(wanted: list[Trial], seconds: float) -> str | None:
    """What went wrong in the check. It has a process to itself, since a bad custom call aborts."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    try:
        finished = subprocess.run(
            [*CHECK, json.dumps([asdict(trial) for trial in wanted])],
            env=os.environ | {"PYTHONPATH": path, "TF_FORCE_GPU_ALLOW_GROWTH": "true"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return f"its start-up check did not end within {seconds:g} s"
    except OSError as error:
        return f"its start-up check could not start ({error})"
    lines = finished.stdout.splitlines() or finished.stderr.splitlines() or [""]
    if finished.returncode == 0 and lines[-1] == PASSED:
        return None
    ending = f"was ended by signal {-finished.returncode}" if finished.returncode < 0 else "failed"
    return f"its start-up check {ending} ({lines[-1][:300] or 'no message'})"


def checked_plan(planner: Planner, dataset: Dataset, runtime: Runtime) -> Plan:
    """Call this before the model is built: TensorFlow takes the card's memory at its first allocation."""
    hardware = planner.config.hardware
    if planner.target.kind != "GPU" or hardware.fused_attention == "off":
        return planner.plan()
    reason = obstacle(planner)
    level = logging.INFO if reason and hardware.fused_attention == "auto" else logging.WARNING
    if not reason:
        plan = planner.plan(fused=True)
        wanted = trials(planner.model.spec, Feeder(planner.task, dataset, plan), planner.target.precision)
        patience = hardware.peer_timeout_seconds / 2 if runtime.workers > 1 else CHECK_SECONDS
        reason = failure(wanted, min(CHECK_SECONDS, patience))
    # The answer changes the micro-batch size, on which all workers must agree.
    if not runtime.gather(np.array([bool(reason)], np.int64)).any():
        logger.info("Attention is fused by cuDNN, which passed its start-up check.")
        return plan
    logger.log(level, "Attention is not fused: %s.", reason or "another worker cannot use the kernels")
    return planner.plan()
