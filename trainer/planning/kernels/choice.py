"""Which fused kernels a job uses, and why the rest takes the plain path of ordinary TensorFlow ops."""

import logging
from dataclasses import dataclass, field, replace

from trainer.config import Config, Hardware
from trainer.kernels import ACTIVATION, ATTENTION, KERNELS, LEAST_CAPABILITY, LOSS, NORM
from trainer.kernels.activation import call as activation
from trainer.kernels.attention import call as attention
from trainer.kernels.launch import XlaLauncher
from trainer.kernels.norm import call as norm
from trainer.layers.operations import PLAIN, Operations
from trainer.models.spec import ModelSpec
from trainer.planning.kernels.check import KernelSupport, check_kernel_support, unsupported_reason
from trainer.runtime.devices import Runtime

logger = logging.getLogger("trainer")


@dataclass(frozen=True)
class KernelChoice:
    kernels: tuple[str, ...] = ()
    capability: int = 0
    plain: dict[str, str] = field(default_factory=dict)  # what takes the plain path, and why

    def operations(self) -> Operations:
        return Operations(XlaLauncher(self.capability), self.kernels) if self.kernels else PLAIN

    def describe(self) -> str:
        """The text of the summary's "Kernels" line."""
        reasons = _group_by_reason(self.plain)
        if not self.kernels and len(reasons) == 1:
            return f"the plain path: {next(iter(reasons))}"
        lines = [f"ours for {', '.join(self.kernels)}"] if self.kernels else []
        lines += [f"the plain path for {parts}: {reason}" for reason, parts in reasons.items()]
        return "\n".join(lines)


def _group_by_reason(reasons: dict[str, str]) -> dict[str, str]:
    """Maps each reason to a comma-separated list of the parts that it applies to."""
    return {
        reason: ", ".join(part for part in reasons if reasons[part] == reason) for reason in reasons.values()
    }


def _find_unsupported(config: Config, spec: ModelSpec) -> dict[str, str]:
    if config.model.keras_model:
        return dict.fromkeys(KERNELS, "Model.keras_model brings its own layers")
    reasons = {}
    blocks = [block for stack in spec.stacks for block in stack.blocks]
    if all(block.head_dim > attention.LARGEST_DEPTH for block in blocks):
        reasons[ATTENTION] = f"this model's heads have over {attention.LARGEST_DEPTH} features"
    for block in blocks:
        if block.hidden_size > norm.LARGEST_WIDTH:
            reasons[NORM] = f"this model is over {norm.LARGEST_WIDTH} features wide"
        if block.activation not in activation.FUNCTIONS:
            reasons[ACTIVATION] = f"no kernel has this model's {block.activation}"
    if spec.body.alters_scores and not spec.decoder:
        reasons[ATTENTION] = f"this model {spec.body.alters_scores}"
    if config.hardware.fused_attention == "off":
        reasons[ATTENTION] = 'Hardware.fused_attention is "off"'
    return reasons


def choose_kernels(config: Config, spec: ModelSpec, checked: KernelSupport) -> KernelChoice:
    needed = [kernel for kernel in KERNELS if kernel != LOSS or "language" in spec.heads]
    if checked.unsupported_reason:
        return KernelChoice(plain=dict.fromkeys(needed, checked.unsupported_reason))
    reasons = checked.failures | _find_unsupported(config, spec)
    kernels = tuple(kernel for kernel in needed if kernel not in reasons)
    plain = {kernel: reasons[kernel] for kernel in needed if kernel in reasons}
    if ATTENTION in kernels and spec.body.alters_scores:
        plain["self-attention"] = f"this model {spec.body.alters_scores}"
    if ATTENTION in kernels and any(block.head_dim > attention.LARGEST_DEPTH for block in spec.body.blocks):
        plain["some layers' attention"] = f"their heads have over {attention.LARGEST_DEPTH} features"
    failed = {kernel: reason for kernel, reason in plain.items() if reason == checked.failures.get(kernel)}
    for reason, listed in _group_by_reason(failed).items():
        logger.warning("Going on without our GPU kernels for %s, which is slower: %s.", listed, reason)
    return KernelChoice(kernels, checked.capability, plain)


def agree_on_kernel_support(hardware: Hardware, runtime: Runtime) -> KernelSupport:
    """All workers must call this. They must agree, since the kernels change the micro-batch size."""
    if 0 < runtime.capability < LEAST_CAPABILITY:
        # Another worker's old card may have changed the precision, which it is now too late to check.
        reason = unsupported_reason(hardware, runtime.precision, {runtime.capability})
        own = KernelSupport(unsupported_reason=reason)
    else:
        own = check_kernel_support(hardware, runtime.precision)
    unusable = runtime.hosts.all_gather(KERNELS if own.unsupported_reason else list(own.failures))
    elsewhere = {kernel: "another worker cannot use it" for kernels in unusable for kernel in kernels}
    return replace(own, failures=elsewhere | own.failures)
