"""The measurements of a stage of --mode=check, and their errors against the reference's."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np

Arrays = dict[str, np.ndarray]

_MAX_SAMPLED = 2**20  # elements of one tensor


@dataclass(frozen=True)
class Measurement:
    """The arrays are samples of each trained tensor, by its path. Only the chief has them."""

    losses: list[float]
    grad_norms: list[float]
    gradients: Arrays  # of step 1, up to a common factor. Empty with Adafactor, which has no first moment.
    updates: Arrays  # the weights' change over all the steps
    gradient_sizes: Arrays  # the root of the optimizer's second moment

    @property
    def defect(self) -> str:
        """Why this measurement is wrong regardless of the reference, such as a NaN. Otherwise empty."""
        arrays = [np.array(self.losses + self.grad_norms), *self.gradients.values(), *self.updates.values()]
        if not all(np.isfinite(each).all() for each in arrays):
            return "some figures are not finite"
        if not any(self.grad_norms) or not any(each.any() for each in self.updates.values()):
            return "every gradient or update is zero"
        return ""


@dataclass(frozen=True)
class Errors:
    """Relative errors against the reference, or the tolerances for them."""

    loss: float
    grad_norm: float
    gradient: float | None
    update: float

    def are_within(self, tolerances: "Errors") -> bool:
        """False if any is NaN."""
        limits = asdict(tolerances)
        return all(error <= limits[name] for name, error in asdict(self).items() if error is not None)


# docs/check.md has the measurements that these rest on.
TOLERANCES = {
    "float32": Errors(loss=1e-3, grad_norm=1e-3, gradient=1e-3, update=1e-2),
    "float16": Errors(loss=0.02, grad_norm=0.03, gradient=0.02, update=0.1),
    "bfloat16": Errors(loss=0.1, grad_norm=0.1, gradient=0.05, update=0.15),
}
WIDEST_TOLERANCES = Errors(loss=0.5, grad_norm=0.5, gradient=0.5, update=0.5)
_ROUNDING_MARGIN = 3


def widen_tolerances(tolerances: Errors, rounding: Errors) -> Errors:
    """Allows for a job whose rounding errors in half precision are unusually large, even on a CPU."""
    widened = asdict(tolerances)
    for name, error in asdict(rounding).items():
        allowed = min(_ROUNDING_MARGIN * (error or 0), getattr(WIDEST_TOLERANCES, name))
        widened[name] = max(widened[name], allowed)
    return Errors(**widened)


def _sample_tensor(tensor: np.ndarray) -> np.ndarray:
    stride = -(-tensor.size // _MAX_SAMPLED)
    # A stride that shared a factor with the row length would never sample some columns.
    while tensor.ndim > 1 and math.gcd(stride, tensor.shape[-1]) > 1:
        stride += 1
    return tensor.reshape(-1)[::stride].copy()


def sample_state(state: Mapping[str, np.ndarray], kind: str) -> Arrays:
    """Samples each of a checkpoint's tensors of one kind, such as "weights"."""
    prefix = f"{kind}/"
    return {
        name.removeprefix(prefix): _sample_tensor(tensor)
        for name, tensor in state.items()
        if name.startswith(prefix)
    }


def sample_gradient_sizes(state: Mapping[str, np.ndarray]) -> Arrays:
    squares = sample_state(state, "square")
    for path in sample_state(state, "rows"):  # Adafactor keeps a matrix's second moment in two factors.
        rows = state[f"rows/{path}"]
        shares = rows / rows.mean(-1, keepdims=True)
        squares[path] = _sample_tensor(shares[..., None] * state[f"columns/{path}"][..., None, :])
    return {path: np.sqrt(square) for path, square in squares.items()}


def _compute_norm(array: np.ndarray) -> float:
    return float(np.linalg.norm(array.astype(np.float64)))


def _compare_tensors(found: Arrays, expected: Arrays) -> float:
    differences = np.array([_compute_norm(found[path] - expected[path]) for path in expected])
    sizes = np.array([_compute_norm(tensor) for tensor in expected.values()])
    return float(np.linalg.norm(differences) / np.linalg.norm(sizes))


def _compare_scalars(found: list[float], expected: list[float]) -> float:
    """The error is relative to the largest value, since the loss on a repeated batch may fall near zero."""
    return float(np.abs(np.subtract(found, expected)).max() / np.abs(expected).max())


def measure_errors(found: Measurement, reference: Measurement) -> Errors:
    def weigh_updates(updates: Arrays) -> Arrays:
        # The optimizer takes a full step even where a gradient is only rounding noise, as a key bias's is.
        return {path: updates[path] * sizes for path, sizes in reference.gradient_sizes.items()}

    with np.errstate(all="ignore"):
        return Errors(
            loss=_compare_scalars(found.losses, reference.losses),
            grad_norm=_compare_scalars(found.grad_norms, reference.grad_norms),
            gradient=_compare_tensors(found.gradients, reference.gradients) if reference.gradients else None,
            update=_compare_tensors(weigh_updates(found.updates), weigh_updates(reference.updates)),
        )
