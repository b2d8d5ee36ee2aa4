"""Learning rates as pure functions of the step, so a resume needs no schedule state."""

import math

from trainer import config


def _glide(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def learning_rate(settings: config.Optimizer, step: int, total_steps: int) -> float:
    """The rate of `step`, counted from 1: transformers' warm-up schedules, and PyTorch's OneCycleLR."""
    peak = settings.learning_rate
    if total_steps == 1:  # A warm-up starts at zero, so the only step would learn nothing.
        return peak
    done = step - 1
    if settings.schedule == "one_cycle":
        top = settings.warmup * total_steps - 1
        start = peak / 25
        if done <= top and top > 0:
            return _glide(start, peak, done / top)
        return _glide(peak, start / 1e4, (done - top) / max(total_steps - 1 - top, 1e-9))
    warmup = math.ceil(settings.warmup * total_steps)
    if done < warmup:
        return peak * done / warmup
    progress = (done - warmup) / max(1, total_steps - warmup)
    rates = {"constant": peak, "linear": peak * (1 - progress), "cosine": _glide(peak, 0, progress)}
    return rates[settings.schedule]
