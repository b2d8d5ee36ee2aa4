"""Every gin parameter, as frozen dataclasses that check their own values.

docs/reference.md describes each one; a test holds it to this file.
"""

import types
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from trainer.errors import UserError


@dataclass(frozen=True)
class Range:
    wording: str
    holds: Callable[[float], bool]


Count = Annotated[int, Range("a whole number from 1 up", lambda value: value >= 1)]
Whole = Annotated[int, Range("a whole number from 0 up", lambda value: value >= 0)]
Positive = Annotated[float, Range("a number above 0", lambda value: value > 0)]
NonNegative = Annotated[float, Range("a number from 0 up", lambda value: value >= 0)]
Rate = Annotated[float, Range("a number from 0 to below 1", lambda value: 0 <= value < 1)]
Share = Annotated[float, Range("a number from 0 to 1", lambda value: 0 <= value <= 1)]
Size = Annotated[int, Range("a whole number from 1 to 65,536", lambda value: 1 <= value <= 2**16)]
SizeOrOff = Annotated[int, Range("a whole number from 0 to 65,536", lambda value: 0 <= value <= 2**16)]
Length = Annotated[int, Range("a whole number from 1 to below 2**31", lambda value: 1 <= value < 2**31)]
LengthOrOff = Annotated[int, Range("a whole number from 0 to below 2**31", lambda value: 0 <= value < 2**31)]
Steps = Annotated[int, Range("a whole number from 1 to 1e15", lambda value: 1 <= value <= 1e15)]
Epochs = Annotated[float, Range("a number above 0 and up to 1e15", lambda value: 0 < value <= 1e15)]
Seed = Annotated[int, Range("a whole number from 0 to below 2**64", lambda value: 0 <= value < 2**64)]
Column = str | Whole | None
Plain = str | bool | float | list | dict | None

_LARGEST_FLOAT32 = 3.4e38
_WORDING = {
    object: "an @reference",
    str: "a quoted string",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    list: "a list",
    dict: "a dict",
}


def _is_too_large(value: Any) -> bool:
    return isinstance(value, int | float) and not abs(value) <= _LARGEST_FLOAT32  # true of NaN too


def _accepts(kind: Any, value: Any) -> bool:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return any(_accepts(option, value) for option in arguments)
    if origin is Annotated:
        return _accepts(arguments[0], value) and arguments[1].holds(value)
    if origin is Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list | tuple) and all(_accepts(arguments[0], item) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_accepts(arguments[1], item) for item in value.values())
    if origin is Callable:
        return callable(value)
    if kind in (int, float):
        return isinstance(value, int | kind) and not isinstance(value, bool) and not _is_too_large(value)
    return isinstance(value, kind)


def _describe(kind: Any) -> str:
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(option) for option in arguments)
    if origin is Annotated:
        return arguments[1].wording
    if origin is Literal:
        return "one of " + ", ".join(f'"{option}"' for option in arguments)
    if origin in (list, dict):
        return f"a {origin.__name__} (each entry {_describe(arguments[-1])})"
    return "an @reference" if origin is Callable else _WORDING.get(kind, "None")


class Scope:
    """A gin scope: its annotations say which values are allowed."""

    @property
    def gin_name(self) -> str:
        return next(kind.__name__ for kind in type(self).__mro__ if Scope in kind.__bases__)

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(type(self), include_extras=True).items():
            value = getattr(self, name)
            if not _accepts(kind, value):
                limit = f" No number may pass {_LARGEST_FLOAT32:g}." if _is_too_large(value) else ""
                raise UserError(
                    f"{type(self).__name__}.{name} is {value!r}, but must be {_describe(kind)}.{limit}"
                )


@dataclass(frozen=True)
class Run(Scope):
    output_dir: str | None = None
    task: str | Callable[..., Any] = "classification"
    seed: Seed = 0
    profile_steps: list[Count] | None = None
    callbacks: list[object] | None = None


@dataclass(frozen=True)
class Model(Scope):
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

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.adapter)


@dataclass(frozen=True)
class Data(Scope):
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

    @property
    def has_training_data(self) -> bool:
        return bool(self.train or self.mixture)


@dataclass(frozen=True)
class Training(Scope):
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


@dataclass(frozen=True)
class Optimizer(Scope):
    name: Literal["adamw", "adafactor"] = "adamw"
    learning_rate: NonNegative = 5e-5
    schedule: Literal["linear", "cosine", "constant", "one_cycle"] = "linear"
    warmup: Share = 0.1
    weight_decay: NonNegative = 0.01
    clip_norm: NonNegative | None = 1.0
    beta1: Rate = 0.9
    beta2: Rate = 0.999
    epsilon: Positive = 1e-8


@dataclass(frozen=True)
class Hardware(Scope):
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
    compilation_cache_gb: Positive = 5


@dataclass(frozen=True)
class Checkpoints(Scope):
    every_steps: Count | None = None
    every_minutes: Positive | None = 10
    keep: Count = 2


@dataclass(frozen=True)
class Generation(Scope):
    max_new_tokens: Length | None = None
    min_new_tokens: LengthOrOff | None = None
    beams: Size | None = None
    temperature: NonNegative | None = None
    top_k: Whole | None = None
    top_p: Share | None = None
    repetition_penalty: Positive | None = None
    length_penalty: float | None = None
    no_repeat_ngram_size: SizeOrOff | None = None


@dataclass(frozen=True)
class Classification(Scope):
    problem: Literal["auto", "single_label", "multi_label", "regression", "binary"] = "auto"
    label_separator: str | None = None
    class_names: bool = True
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    label_smoothing: Rate = 0.0


@dataclass(frozen=True)
class QuestionAnswering(Scope):
    stride: Whole | None = None
    max_question_length: Count = 64
    max_answer_length: Count = 30
    allow_no_answer: bool | None = None


@dataclass(frozen=True)
class MaskedLM(Scope):
    mask_rate: Rate = 0.15
    sentence_objective: Literal["next_sentence", "sentence_order"] | None = None


@dataclass(frozen=True)
class Features(Scope):
    layers: list[int] | None = None
    pooling: Literal["mean", "first", "last", "none"] | None = None


@dataclass(frozen=True)
class Embedding(Scope):
    scale: Positive | None = None
    prompt: str | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    similarity: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None
    higher_is_closer: bool | None = None


@dataclass(frozen=True)
class Preference(Scope):
    beta: Positive = 0.1
    reference: str | None = None
    reference_revision: str | None = None
    disable_dropout: bool = True


@dataclass(frozen=True)
class Distillation(Scope):
    teacher: str | None = None
    teacher_revision: str | None = None
    weight: Share = 0.5
    temperature: Positive = 2.0


@dataclass(frozen=True)
class Export(Scope):
    version: Steps | None = None


@dataclass(frozen=True)
class Compare(Scope):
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
    classification: Classification = Classification()
    question_answering: QuestionAnswering = QuestionAnswering()
    masked_lm: MaskedLM = MaskedLM()
    features: Features = Features()
    imports: tuple[str, ...] = ()  # the gin files' import statements
    own_bindings: tuple[tuple[str, str], ...] = ()  # for the user's own configurables: name, value as text
    # The gin that binds those, macros included. None in a config that `load_config` did not make.
    own_statements: tuple[str, ...] | None = field(default=None, compare=False, repr=False)
    embedding: Embedding = Embedding()
    preference: Preference = Preference()
    distillation: Distillation = Distillation()
    export: Export = Export()
    compare: Compare = Compare()

    def parameters(self) -> dict[str, Any]:
        """Every value, under its gin name."""
        scopes = (scope for scope in vars(self).values() if isinstance(scope, Scope))
        return {f"{scope.gin_name}.{name}": value for scope in scopes for name, value in vars(scope).items()}

    def with_parameters(self, values: dict[str, Any]) -> "Config":
        """A copy with these values, which go by their gin names."""
        fields = {scope.gin_name: name for name, scope in vars(self).items() if isinstance(scope, Scope)}
        config = self
        for parameter, value in values.items():
            scope, _, name = parameter.partition(".")
            changed = replace(getattr(config, fields[scope]), **{name: value})
            config = replace(config, **{fields[scope]: changed})
        return config

    def required(self, parameter: str) -> str:
        value = self.parameters()[parameter]
        if not value:
            raise UserError(f"{parameter} is not set. Add --gin_param='{parameter}=\"...\"'.")
        return value
