"""Checks that an adapter is applied to its own base model, however that model's files are sharded."""

import zlib

import numpy as np

from trainer.errors import UserError
from trainer.hub.adapters.reading import NOTES, Adapter
from trainer.hub.adapters.tables import language_architecture
from trainer.hub.export import Export
from trainer.hub.files.bitsandbytes import QuantizedTensor
from trainer.hub.files.tensors import LazyTensor
from trainer.hub.pretrained import Pretrained


def _checksum(tensor: np.ndarray) -> str:
    return f"{zlib.crc32(np.ascontiguousarray(tensor).data):08x}"


def _as_stored(tensor: LazyTensor) -> LazyTensor:
    """A base is the same base whether or not Model.quantization rounds it, so its own values are compared."""
    return (tensor.original or tensor) if isinstance(tensor, QuantizedTensor) else tensor


def quantization_on_load(source: Pretrained) -> str | None:
    """The 4-bit format that the model was rounded to as it loaded, which its files do not show."""
    is_rounded = any(_as_stored(tensor) is not tensor for tensor in source.tensors.values())
    return source.quantization.format.name if source.quantization and is_rounded else None


def checksum_base(export: Export) -> dict[str, str]:
    """Returns a checksum, by name, of each base weight that stays frozen under the adapter."""
    weights = export.weights
    source = weights.source
    base = source.base or source
    architecture = weights.architecture
    checksums = {}
    for path, stored in weights.stored.items():
        name = architecture.name_of(path)
        is_from_base = stored in base.tensors and stored not in source.replaced
        if name and is_from_base and not weights.model.parameters[path].trains:
            original = _as_stored(base.tensors[stored])
            # The base's file may be gone by now, so read it only if 4 bits or an adapter changed this weight.
            is_intact = source.tensors[stored] is original
            checksums[name] = _checksum(export.unmerged(path, stored) if is_intact else original())
    return checksums


def _find_difference(base: Pretrained, adapter: Adapter) -> str | None:
    architecture = language_architecture(base)
    for name, expected in adapter.notes["base_checksums"].items():
        # The adapter may be of AutoModel's class, whose names have no prefix.
        stored = base.find(architecture, name) or base.find(architecture, architecture.prefix + name)
        if not stored:
            return f"its {name} is missing"
        if _checksum(_as_stored(base.tensors[stored])()) != expected:
            return f"its {name} has other values"
    recorded = adapter.notes.get("base_config")
    if recorded and not base.matches_config(recorded, f"The {NOTES} of {adapter.name}"):
        return "its config.json describes another model"
    return None


def check_base(base: Pretrained, adapter: Adapter) -> None:
    if not base.tensors:  # A plan reads no weights.
        return
    if difference := _find_difference(base, adapter):
        revision = adapter.base_revision(base.name)
        remedy = f'Set Model.revision="{revision}"' if revision else "Set Model.name to that model"
        raise UserError(
            f"{base.name} is not the base model that the adapter {adapter.name} was trained on: "
            f"{difference}. {remedy}, or use the run's model/ folder. "
            f'To put the adapter on this model all the same, remove "base_checksums" from its {NOTES}.'
        )
