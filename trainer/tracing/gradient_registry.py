"""Takes a model's custom gradients out of TensorFlow's registry once its programs are gone.

TensorFlow keeps each for the life of the process, and with it the graph and the weights that it refers to.
"""

import contextlib
import gc
import weakref
from collections.abc import Iterable, Iterator

from tensorflow.python.framework import ops

_registry = ops.gradient_registry._registry


def _unregister(names: Iterable[str]) -> None:
    for name in names:
        _registry.pop(name, None)


@contextlib.contextmanager
def gradients_owned_by(owner: object) -> Iterator[None]:
    """The custom gradients that are traced within last only as long as `owner`."""
    before = set(_registry)
    try:
        yield
    finally:
        traced = [name for name in set(_registry) - before if name.startswith("CustomGradient")]
        weakref.finalize(owner, _unregister, traced)


def collect_models() -> None:
    """Frees the weights of every model that is no longer in use."""
    gc.collect()  # This frees the programs, which unregisters their gradients.
    gc.collect()  # This frees the weights that those gradients referred to.
