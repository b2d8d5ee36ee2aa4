"""The start-up check: which of our kernels this machine's cards can run, whatever the model."""

import functools
import json
import logging
import sys
from dataclasses import dataclass, field

from trainer.config import Hardware
from trainer.kernels import KERNELS, LEAST_CAPABILITY, compilation
from trainer.runtime import compilation_cache, machine
from trainer.runtime.cluster import find_cluster
from trainer.runtime.devices import Card, visible_cards

logger = logging.getLogger("trainer")

TRIALS = [sys.executable, "-m", "trainer.planning.kernels.trials"]
TRIAL_SECONDS = 300


@dataclass(frozen=True)
class KernelSupport:
    capability: int = 0
    unsupported_reason: str | None = None  # why no kernel is even tried
    failures: dict[str, str] = field(default_factory=dict)  # by kernel


def usable_cards(hardware: Hardware) -> list[Card]:
    return [] if hardware.cpu_replicas or machine.wants_tpu(hardware) else visible_cards()


def unsupported_reason(hardware: Hardware, precision: str, capabilities: set[int]) -> str | None:
    """Why a job with these settings, on cards of these capabilities, uses no kernel."""
    if not capabilities:
        return "our kernels are for NVIDIA GPUs"
    if hardware.kernels == "off":
        return 'Hardware.kernels is "off"'
    if hardware.xla is False:
        return "our kernels need XLA"
    if min(capabilities) < LEAST_CAPABILITY:
        return "our kernels need a card of compute capability 8.0 or later"
    if precision == "float32":
        return "our kernels need half precision"
    if len(capabilities) > 1:
        return "our kernels need cards of one generation"
    return None


@functools.cache
def check_kernel_support(hardware: Hardware, precision: str) -> KernelSupport:
    """Call this before connecting to the devices, as TensorFlow then takes their memory."""
    cards = usable_cards(hardware)
    if reason := unsupported_reason(hardware, precision, {card.capability for card in cards}):
        return KernelSupport(unsupported_reason=reason)
    card = cards[0]
    if machine.package_version("triton") is None:
        reason = "Triton is not installed (pip install '.[gpu]' brings it)"
        return KernelSupport(card.capability, failures=dict.fromkeys(KERNELS, reason))

    # The key covers the card, the driver, TensorFlow, Triton and our sources. Only a pass is cached,
    # since a failure may be temporary.
    key = json.dumps(["check", card.name, precision, compilation_cache.toolchain(), compilation.toolchain()])
    if compilation.read_record(key):
        return KernelSupport(card.capability)
    logger.info("Checking our GPU kernels on this %s. A pass is remembered.", card.name)
    # Workers that have a cached result wait for this one, and must not time out meanwhile.
    seconds = min(TRIAL_SECONDS, hardware.peer_timeout_seconds / 2) if find_cluster() else TRIAL_SECONDS
    failures = _run_trials(card.capability, precision, seconds)
    if not failures:
        compilation.write_record(key, True)
    return KernelSupport(card.capability, failures=failures)


@functools.cache  # Once TensorFlow holds the cards' memory, a second trial could not start.
def _run_trials(capability: int, precision: str, seconds: float) -> dict[str, str]:
    """Uses a subprocess, since a bad kernel may abort its process or corrupt its CUDA context."""
    command = [*TRIALS, str(capability), precision]
    try:
        return compilation.run_child(command, {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}, seconds)
    except ChildProcessError as error:
        return dict.fromkeys(KERNELS, f"the start-up check {error}")
