"""Interprets an adapter_config.json for each module, by the same rules as PEFT."""

import math
import time
from typing import Any

import regex

from trainer.errors import UserError
from trainer.hub.adapters.experts import is_experts_module
from trainer.hub.adapters.lora import is_named
from trainer.hub.adapters.reading import Adapter
from trainer.hub.head_classes import LABEL_HEAD_MODULES
from trainer.layers.parameters import LoraSize

_DEFAULT_RANK = _DEFAULT_ALPHA = 8
# A regular expression from an untrusted file could take unbounded time or memory.
_MATCHING_SECONDS = 3.0
_MAX_UNROLLED_LENGTH = 10**5


def _as_list(value: Any) -> list[Any]:
    if value is None or value == "":
        return []
    return value if isinstance(value, list) else [value]


class PeftRules:
    """Modules and weights go by their names in the model that PEFT wraps."""

    def __init__(self, adapter: Adapter) -> None:
        self._name = adapter.name
        self._settings = adapter.settings
        self._modules_to_save = _as_list(self._settings.get("modules_to_save"))
        self._head_modules = LABEL_HEAD_MODULES.get(adapter.head_kind or "", [])
        self._seconds_left = _MATCHING_SECONDS
        self._rank = self._settings.get("r", _DEFAULT_RANK)
        self._alpha = self._settings.get("lora_alpha", _DEFAULT_ALPHA)
        self.usual_size = self._size(self._rank, self._alpha)

    def _size(self, rank: int, alpha: float) -> LoraSize:
        return LoraSize(rank, alpha / rank ** (0.5 if self._settings.get("use_rslora") else 1))

    def _match(self, pattern: str, module: str) -> regex.Match[str] | None:
        """Matches the module's whole name, within a budget of time for the whole adapter."""
        started = time.thread_time()
        repeats = math.prod(max(1.0, float(count)) for count in regex.findall(r"\{\s*(\d+)", pattern))
        try:
            if self._seconds_left <= 0 or repeats * len(pattern) > _MAX_UNROLLED_LENGTH:
                raise TimeoutError("it is too costly")
            found = regex.fullmatch(pattern, module, timeout=_MATCHING_SECONDS)
        except (regex.error, TimeoutError, RecursionError) as error:
            raise UserError(
                f"The adapter {self._name} has the pattern {pattern!r:.80}, which cannot be matched: {error}."
            ) from error
        self._seconds_left -= time.thread_time() - started
        return found

    def _look_up(self, setting: str, module: str, default: Any) -> Any:
        """The value of the first key that matches the end of the module's name."""
        for key, value in (self._settings.get(setting) or {}).items():
            # Some tools list every module by name, and compiling that many patterns would take long.
            is_plain = key.replace(".", "").replace("_", "").isalnum()
            if is_named(module, key) if is_plain else self._match(rf"(?:.*\.)?(?:{key})", module):
                return value
        return default

    def size_of(self, module: str) -> LoraSize:
        rank = self._look_up("rank_pattern", module, self._rank)
        return self._size(rank, self._look_up("alpha_pattern", module, self._alpha))

    def is_saved(self, name: str) -> bool:
        """Whether the module or weight lies within a module that PEFT trains and saves whole."""
        return any(f".{saved}." in f".{name}." for saved in self._modules_to_save + self._head_modules)

    def is_saved_by_name(self, module: str) -> bool:
        return any(is_named(module, saved) for saved in self._modules_to_save)

    def _is_chosen_by(self, setting: str, module: str) -> bool:
        """A string is a pattern for the whole name, and a list has the ends of names."""
        wanted = self._settings.get(setting) or []
        if isinstance(wanted, str):
            return wanted.lower() == "all-linear" or bool(self._match(wanted, module))
        return any(is_named(module, each) for each in wanted)

    def _find_layer(self, module: str) -> int | None:
        for container in _as_list(self._settings.get("layers_pattern")) or [r"[^.]*"]:
            if found := self._match(rf"(?:|.*?\.){container}\.(?P<layer>\d+)\..*", module):
                return int(found["layer"]) if found["layer"] else None
        return None

    def is_target(self, module: str) -> bool:
        if self._is_chosen_by("exclude_modules", module):
            return False
        if is_experts_module(module):
            return self._is_chosen_by("target_parameters", module)
        if not self._is_chosen_by("target_modules", module):
            return False
        targets = self._settings["target_modules"]
        layers = _as_list(self._settings.get("layers_to_transform"))
        # layers_to_transform does not apply to a pattern, or to a module that is listed by its full name.
        if not layers or isinstance(targets, str) or module in targets:
            return True
        return self._find_layer(module) in layers

    def token_indices(self, module: str, is_input: bool) -> list[int]:
        """The rows of a token table that PEFT trains. A bare list is for the input table."""
        indices = self._settings.get("trainable_token_indices") or []
        if isinstance(indices, list):
            return indices if is_input else []
        return next((ids for key, ids in indices.items() if is_named(module, key)), [])
