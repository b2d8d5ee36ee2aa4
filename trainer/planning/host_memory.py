"""How much of a host's memory a job needs."""

from trainer.models.transformer import Transformer


def host_bytes(model: Transformer) -> int:
    """What a host needs to save or resume: the trained weights and two moments of each, whole."""
    return sum(12 * parameter.size for parameter in model.trained)
