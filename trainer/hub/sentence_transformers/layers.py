"""The modules of sentence-transformers that follow the pooling: their configs and their weights."""

from pathlib import Path
from typing import Any

from trainer.errors import UserError
from trainer.hub.export import Export
from trainer.hub.files.shards import write_file
from trainer.hub.files.tensors import Tensors, open_tensors
from trainer.models.heads import POOLED_ACTIVATIONS
from trainer.models.spec import PooledLayerSpec
from trainer.models.transformer import AFTER_POOLING

KINDS = ("Dense", "LayerNorm", "Dropout", "Normalize")
WEIGHTS = "model.safetensors"
_POOLED = "sentence_embedding"  # that library's name for the pooled vector
_MAX_FEATURES = 2**16


class Unsupported(Exception):
    """Names something that a checkpoint asks for and that we cannot do."""


def parse_layer(kind: str, config: dict[str, Any], inputs: int) -> PooledLayerSpec:
    """`inputs` is the width of the vector that the module gets."""
    for key in ("module_input_name", "module_output_name"):
        if config.get(key) not in (None, _POOLED):
            raise Unsupported(f"the module {kind} with {key}={config[key]!r}")
    if kind == "Dense":
        return _parse_dense(config, inputs)
    if kind != "Dropout":
        return PooledLayerSpec(kind=kind, inputs=inputs, outputs=inputs)
    rate = config.get("dropout", 0.2)
    if not 0 <= rate < 1:
        raise ValueError(f"the module Dropout has the rate {rate}")
    return PooledLayerSpec(kind=kind, inputs=inputs, outputs=inputs, dropout=rate)


def _parse_dense(config: dict[str, Any], inputs: int) -> PooledLayerSpec:
    function = config.get("activation_function", "torch.nn.Tanh")
    activation = function.rpartition(".")[2]
    if not function.startswith("torch.") or activation not in POOLED_ACTIVATIONS:
        raise Unsupported(f"the module Dense with the activation {function}")
    if config["in_features"] != inputs:
        raise ValueError(f"the module Dense takes {config['in_features']} features, but gets {inputs}")
    outputs = config["out_features"]
    if not isinstance(outputs, int) or not 0 < outputs <= _MAX_FEATURES:
        raise ValueError(f"the module Dense has out_features={outputs!r}")
    return PooledLayerSpec(
        kind="Dense",
        inputs=inputs,
        outputs=outputs,
        bias=bool(config.get("bias", True)),
        activation=activation,
        residual=bool(config.get("use_residual")),
    )


def format_layer(spec: PooledLayerSpec) -> dict[str, Any]:
    """The module's config.json. Normalize needs none."""
    if spec.kind == "LayerNorm":
        return {"dimension": spec.inputs}
    if spec.kind == "Dropout":
        return {"dropout": spec.dropout}
    if spec.kind == "Normalize":
        return {}
    config = {
        "in_features": spec.inputs,
        "out_features": spec.outputs,
        "bias": spec.bias,
        "activation_function": f"torch.nn.{spec.activation}",
    }
    # Most versions of that library refuse a key that they do not know.
    return config | ({"use_residual": True} if spec.residual else {})


def list_weight_shapes(spec: PooledLayerSpec) -> dict[str, tuple[int, ...]]:
    """By the weights' names in the module's file."""
    if spec.kind == "LayerNorm":
        return {"norm.weight": (spec.inputs,), "norm.bias": (spec.inputs,)}
    shapes: dict[str, tuple[int, ...]] = {}
    if spec.kind == "Dense":
        shapes["linear.weight"] = (spec.outputs, spec.inputs)
        if spec.bias:
            shapes["linear.bias"] = (spec.outputs,)
        if spec.residual and spec.inputs != spec.outputs:
            shapes["residual.weight"] = (spec.outputs, spec.inputs)
    return shapes


def open_layer_weights(name: str, spec: PooledLayerSpec, file: Path) -> Tensors:
    """Returns the layer's initial weights, under our parameter paths."""
    if not file.exists():
        raise UserError(
            f"The module {spec.kind} in {file.parent} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) "
            "are never read, as they can run code: load and save the model once with sentence-transformers."
        )
    stored = open_tensors([file])
    found = {weight: read().shape for weight, read in stored.items()}
    wanted = list_weight_shapes(spec)
    if found != wanted:
        raise UserError(f"{file} holds {found}, but its config.json calls for {wanted}.")
    return {f"{AFTER_POOLING}.{name}.{weight}": read for weight, read in stored.items()}


def write_layer_weights(folder: Path, export: Export) -> None:
    """Writes each module's weights into its folder, which holds its config already."""
    for name, spec in export.architecture.spec.after_pooling.items():
        paths = {weight: f"{AFTER_POOLING}.{name}.{weight}" for weight in list_weight_shapes(spec)}
        if paths:
            tensors = {weight: export.pending(path) for weight, path in paths.items()}
            write_file(folder / name / WEIGHTS, tensors, export.dtype)
