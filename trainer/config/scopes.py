"""The gin scopes that all tasks share, and the `Config` that holds them beside the tasks' own.

docs/reference.md describes each parameter, and a test holds it to the code.
"""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from trainer.config.settings import (
    Count,
    Epochs,
    Length,
    LengthOrOff,
    NonNegative,
    Number,
    Positive,
    Rate,
    Seed,
    Settings,
    Share,
    Size,
    SizeOrOff,
    Steps,
    Whole,
)
from trainer.errors import UserError

Column = str | Whole | None
Plain = str | bool | Number | list | dict | None
Base = TypeVar("Base")
TaskSettings = TypeVar("TaskSettings", bound=Settings)


def classes_in_task_folders(module_name: str, base: type[Base]) -> list[type[Base]]:
    """The subclasses of `base` that are defined in any trainer/tasks/*/MODULE_NAME.py."""
    classes = []
    for file in sorted(Path(__file__).parents[1].glob(f"tasks/*/{module_name}.py")):
        module = importlib.import_module(f"trainer.tasks.{file.parent.name}.{module_name}")
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if issubclass(kind, base) and kind.__module__ == module.__name__:
                classes.append(kind)
    return classes


@functools.cache
def default_task_settings() -> tuple[Settings, ...]:
    return tuple(kind() for kind in classes_in_task_folders("settings", Settings))


class Run(Settings):
    output_dir: str | None = None
    task: str | Callable[..., Any] = "classification"
    seed: Seed = 0
    profile_steps: list[Count] | None = None
    callbacks: list[object] | None = None
    overwrite: bool = False

    affect_predictions = ("seed",)


class Model(Settings):
    name: str | None = None
    decoder_name: str | None = None
    random_weights: bool = False
    keras_model: Callable[..., Any] | None = None
    dropout: Rate | None = None
    attention_dropout: Rate | None = None
    trainable_layers: Whole | None = None
    head_hidden_size: Size | None = None
    lora_rank: SizeOrOff | None = None
    lora_alpha: Positive | None = None
    recompute: bool | None = None
    revision: str | None = None
    decoder_revision: str | None = None
    lora_targets: str | list[str] | None = None
    lora_dropout: Rate | None = None
    adapter: str | None = None
    adapter_revision: str | None = None
    unfreeze_embeddings: bool = True
    quantization: Literal["nf4"] | None = None

    may_change_on_resume = ("recompute",)

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.adapter)


class Data(Settings):
    train: str | None = None
    eval: str | None = None
    predict: str | None = None
    train_target: str | None = None
    eval_target: str | None = None
    eval_share: Rate = 0.0
    text_column: Column = None
    pair_column: Column = None
    label_column: Column | list[str | Whole] = None
    target_column: Column = None
    prefix: str = ""
    max_length: Count | None = None
    max_target_length: Count | None = None
    pack: bool = True
    skip_unlabelled: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    header: bool | Count | None = None
    sheet: str | None = None
    as_chat: bool | None = None
    mixture: dict[str, Positive] | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Plain] | None = None
    subset: str | None = None
    revision: str | None = None
    corpus: str | None = None

    affect_predictions = ("text_column", "pair_column")
    # The content is compared in the place of `train_target`, `subset` and `revision`.
    may_change_on_resume = (
        "pack",
        "eval",
        "eval_target",
        "corpus",
        "predict",
        "train_target",
        "subset",
        "revision",
    )

    @property
    def has_training_data(self) -> bool:
        return bool(self.train or self.mixture)


class Training(Settings):
    batch_size: Count = 32
    micro_batch_size: Count | None = None
    steps: Steps | None = None
    epochs: Epochs = 3
    log_every: Count = 10
    eval_every: Count | None = None
    best_metric: str | None = None
    patience: Count | None = None
    steps_per_call: Count | None = None
    greater_is_better: bool | None = None
    eval_on_start: bool = True
    report_replies: SizeOrOff = 4


class Optimizer(Settings):
    name: Literal["adamw", "adafactor"] = "adamw"
    learning_rate: NonNegative = 5e-5
    schedule: Literal["linear", "cosine", "constant", "one_cycle"] = "linear"
    warmup: Share = 0.1
    weight_decay: NonNegative = 0.01
    clip_norm: NonNegative | None = 1.0
    beta1: Rate = 0.9
    beta2: Rate = 0.999
    epsilon: Positive = 1e-8


class Hardware(Settings):
    strategy: Literal["auto", "tpu", "mirrored", "multi_worker", "one_device"] = "auto"
    precision: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    cpu_replicas: Size | None = None
    xla: bool | None = None
    static_shapes: bool | None = None
    kernels: Literal["auto", "off"] = "auto"
    fused_attention: Literal["auto", "off"] = "auto"
    compilation_cache: bool | None = None
    memory_gb: Positive | None = None
    device: str | None = None
    peer_timeout_seconds: Positive = 600
    tpu_name: str | None = None
    tpu_zone: str | None = None
    tpu_project: str | None = None
    tpu_wait_minutes: Positive = 20
    sharding: Literal["auto", "none", "optimizer", "full"] = "auto"
    devices: Size | None = None
    devices_per_host: Size | None = None
    compilation_cache_gb: Positive = 5


class Checkpoints(Settings):
    every_steps: Count | None = None
    every_minutes: Positive | None = 10
    keep: Count = 2


class Generation(Settings):
    max_new_tokens: Length | None = None
    min_new_tokens: LengthOrOff | None = None
    beams: Size | None = None
    temperature: NonNegative | None = None
    top_k: Whole | None = None
    top_p: Share | None = None
    repetition_penalty: Positive | None = None
    length_penalty: Number | None = None
    no_repeat_ngram_size: SizeOrOff | None = None


class Export(Settings):
    version: Steps | None = None
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"


class Compare(Settings):
    runs: list[str] | None = None


@dataclass(frozen=True)
class Config:
    run: Run = Run()
    model: Model = Model()
    data: Data = Data()
    training: Training = Training()
    optimizer: Optimizer = Optimizer()
    hardware: Hardware = Hardware()
    checkpoints: Checkpoints = Checkpoints()
    generation: Generation = Generation()
    export: Export = Export()
    compare: Compare = Compare()
    tasks: tuple[Settings, ...] = field(default_factory=default_task_settings)
    imports: tuple[str, ...] = ()  # The gin files' import statements.
    own_bindings: tuple[tuple[str, str], ...] = ()  # For the user's own configurables: name, value as text.
    own_macros: tuple[tuple[str, str], ...] = field(default=(), compare=False, repr=False)
    # The gin that binds those, macros included. None in a config that `load_config` did not make.
    own_statements: tuple[str, ...] | None = field(default=None, compare=False, repr=False)

    @property
    def scopes(self) -> list[Settings]:
        return [*(value for value in vars(self).values() if isinstance(value, Settings)), *self.tasks]

    def get(self, kind: type[TaskSettings]) -> TaskSettings:
        """A shipped task's own settings."""
        return next(scope for scope in self.tasks if isinstance(scope, kind))

    def parameters(self) -> dict[str, Any]:
        """Every value, under its gin name."""
        return {
            f"{scope.gin_name()}.{name}": value
            for scope in self.scopes
            for name, value in vars(scope).items()
        }

    def parameters_that(self, role: str) -> dict[str, Any]:
        """Those that their scope lists in a class variable of `Settings`, such as "affect_encoding"."""
        listed = [(scope, name) for scope in self.scopes for name in getattr(scope, role)]
        return {f"{scope.gin_name()}.{name}": getattr(scope, name) for scope, name in listed}

    def changed_parameters_that(self, role: str) -> dict[str, Any]:
        """Those of `parameters_that` which differ from their defaults."""
        defaults = Config().parameters()
        return {name: value for name, value in self.parameters_that(role).items() if value != defaults[name]}

    def with_parameters(self, values: dict[str, Any]) -> "Config":
        """A copy with these values, which go by their gin names."""
        changes: dict[str, dict[str, Any]] = {scope.gin_name(): {} for scope in self.scopes}
        for parameter, value in values.items():
            scope_name, _, name = parameter.partition(".")
            changes[scope_name][name] = value

        def update(scope: Any) -> Any:
            return replace(scope, **changes[scope.gin_name()])

        shared = {name: update(value) for name, value in vars(self).items() if isinstance(value, Settings)}
        return replace(self, **shared, tasks=tuple(map(update, self.tasks)))

    def required(self, parameter: str) -> str:
        value = self.parameters()[parameter]
        if not value:
            raise UserError(f"{parameter} is not set. Add --gin_param='{parameter}=\"...\"'.")
        return value
