"""Gives each weight its initial value: loaded from the checkpoint, or initialised from the seed."""

import re
from collections.abc import Collection

import numpy as np

from trainer.errors import UserError
from trainer.hub.architecture import Architecture
from trainer.hub.files.bitsandbytes import QuantizedTensor
from trainer.hub.pretrained import Pretrained
from trainer.layers.parameters import TOKEN_ROWS, Parameter, is_adapter_weight
from trainer.layers.quantization.format import QuantizedMatrix
from trainer.layers.quantization.nf4 import quantize
from trainer.models.transformer import TEACHER_PREFIX, Transformer

# Stored tensors that may be ignored: the heads of other tasks, and buffers that we compute.
_IGNORED = (
    r"(^|\.)(cls|classifier|pre_classifier|classification_head|score|qa_outputs|lm_head|predictions|pooler"
    r"|sop_classifier|multiple_choice_head|vocab_(transform|layer_norm|projector)|heads|own)\."
    r"|(position_ids|token_type_ids|\.attn\.(masked_)?bias|inv_freq|final_logits_bias|\.version)$"
    r"|EncDecAttention\.relative_attention_bias"
)


def _format_names(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


class StartingWeights:
    """The float32 value that each weight had before training."""

    def __init__(self, model: Transformer, source: Pretrained, architecture: Architecture, seed: int) -> None:
        self.model = model
        self.source = source
        self.architecture = architecture
        self.seed = seed
        self.teacher: StartingWeights | None = None
        self.stored: dict[str, str] = {}
        self._kept_rows: dict[str, dict[int, int]] = {}
        for path in model.parameters:
            # With a user's own body, the checkpoint's heads do not apply.
            name = None if "body" in model.own else architecture.name_of(path)
            own_path = path.removeprefix(TEACHER_PREFIX)
            found = own_path if own_path in source.tensors else name and source.find(architecture, name)
            if found:
                self.stored[path] = found
        # Keras has initialised the user's own layers. Keep those values, so that a run can start over.
        self._own = {
            path: parameter.variable.numpy()
            for path, parameter in model.parameters.items()
            if parameter.variable is not None
        }
        # Only the export needs these, but they are read now since the file may have changed by then.
        self.carried = {}
        for name, shape in architecture.carried.items():
            found = source.find(architecture, name)
            self.carried[name] = source.tensors[found]() if found else np.zeros(shape, np.float32)

    @property
    def untouched(self) -> list[str]:
        """The stored weights that training has no use for, but that an export must keep."""
        pattern = self.architecture.untouched
        names = (name for name in self.source.tensors if pattern and re.search(pattern, name))
        return [name for name in names if not name.endswith("position_ids")]

    def forget(self, pattern: str) -> None:
        """Reinitialises the matching weights, though the checkpoint holds them."""
        self.stored = {path: name for path, name in self.stored.items() if not re.match(pattern, path)}

    def keep_rows(self, pattern: str, rows: dict[int, int]) -> None:
        """Reinitialises the matching weights, except for `rows`, which maps a new row to a stored one."""
        self._kept_rows = {path: rows for path in self.stored if re.match(pattern, path)}

    def new_modules(self) -> list[str]:
        names = (self.architecture.name_of(path) or path for path in self.new)
        modules = (name.rpartition(".")[0] for name in names)
        return list(dict.fromkeys(re.sub(r"\.\d+\.(\w+).*", r".*.\1", module) for module in modules))

    @property
    def new(self) -> list[str]:
        """The paths of the weights that the checkpoint lacks, except for adapters and fixed zeros."""
        return [
            path
            for path in self.model.parameters
            if path not in self.stored
            and not is_adapter_weight(path)
            and self.architecture.name_of(path) != "final_logits_bias"
        ]

    def check(self) -> None:
        source = self.source
        architecture = self.architecture
        if not source.tensors or "body" in self.model.own:
            return
        in_body = [path for path in self.new if re.match(f"({TEACHER_PREFIX})?(body|decoder)", path)]
        missing = [str(architecture.name_of(path)) for path in in_body]
        missing = [name for name in missing if not (source.may_lack and re.search(source.may_lack, name))]
        if missing:
            raise UserError(
                f"{source.name} lacks weights that its config.json calls for: {_format_names(missing)}."
            )
        twins = {*architecture.aliases, *architecture.aliases.values()}
        used = {*self.stored.values(), *(form for name in twins for form in architecture.forms_of(name))}
        ignored = re.compile("|".join(filter(None, [_IGNORED, architecture.ignored, architecture.untouched])))
        if unused := [name for name in source.tensors if name not in used and not ignored.search(name)]:
            raise UserError(
                f"{source.name} has weights that its config.json has no place for: {_format_names(unused)}."
            )
        for path, name in self.stored.items():
            if path not in self._kept_rows:
                source.check_shape(architecture, name, self.model.parameters[path].shape)

    def _quantized(self, parameter: Parameter) -> QuantizedMatrix:
        if parameter.path not in self.stored:
            return quantize(parameter.draw(self.seed))
        tensor = self.source.tensors[self.stored[parameter.path]]
        assert isinstance(tensor, QuantizedTensor)
        return tensor.read_quantized()

    def value(self, parameter: Parameter) -> np.ndarray:
        if parameter.packed:
            return self._quantized(parameter).dequantize()
        if parameter.path.endswith(TOKEN_ROWS):
            table = parameter.path.removesuffix(TOKEN_ROWS)
            ids = list(self.model.tuning.token_rows[table])
            return self.value(self.model.parameters[f"{table}weight"])[ids]
        name = self.stored.get(parameter.path)
        if name is None:
            return self._own[parameter.path] if parameter.path in self._own else parameter.draw(self.seed)
        value = self.source.tensors[name]()
        if self.architecture.is_transposed(name):
            value = value.T if len(parameter.shape) > 1 else value.reshape(-1)
        if rows := self._kept_rows.get(parameter.path):
            drawn = np.array(parameter.draw(self.seed))
            if value.shape[1:] == drawn.shape[1:] and max(rows.values()) < len(value):
                drawn[list(rows)] = value[list(rows.values())]
                return drawn
        self.source.check_shape(self.architecture, name, parameter.shape)
        return value

    def _held_value(self, held: Parameter) -> np.ndarray:
        parameter = self.model.parameters[held.path]
        return self._quantized(parameter).packed if parameter.packed else self.value(parameter)

    def load(self) -> None:
        self.model.load(self._held_value)
        if self.teacher:
            self.teacher.load()
