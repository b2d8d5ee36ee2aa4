"""The base class of a gin scope, and the types that say which values its parameters take."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, dataclass_transform

from pydantic import Field

from trainer.config.value_types import GIN_WORDS, describe_type, has_type
from trainer.errors import UserError

_LARGEST_FLOAT32 = 3.4e38


def _bounded(description: str, **bounds: Any) -> Any:
    limits: dict[str, Any] = {"ge": -_LARGEST_FLOAT32, "le": _LARGEST_FLOAT32} | bounds
    return Field(description=description, **limits)


Number = Annotated[float, _bounded("a number")]
Positive = Annotated[float, _bounded("a number above 0", gt=0)]
NonNegative = Annotated[float, _bounded("a number from 0 up", ge=0)]
Rate = Annotated[float, _bounded("a number from 0 to below 1", ge=0, lt=1)]
Share = Annotated[float, _bounded("a number from 0 to 1", ge=0, le=1)]
Epochs = Annotated[float, _bounded("a number above 0 and up to 1e15", gt=0, le=1e15)]
Count = Annotated[int, Field(description="a whole number from 1 up", ge=1, le=int(_LARGEST_FLOAT32))]
Whole = Annotated[int, Field(description="a whole number from 0 up", ge=0, le=int(_LARGEST_FLOAT32))]
Size = Annotated[int, Field(description="a whole number from 1 to 65,536", ge=1, le=2**16)]
SizeOrOff = Annotated[int, Field(description="a whole number from 0 to 65,536", ge=0, le=2**16)]
Length = Annotated[int, Field(description="a whole number from 1 to below 2**31", ge=1, lt=2**31)]
LengthOrOff = Annotated[int, Field(description="a whole number from 0 to below 2**31", ge=0, lt=2**31)]
Steps = Annotated[int, Field(description="a whole number from 1 to 1e15", ge=1, le=10**15)]
Seed = Annotated[int, Field(description="a whole number from 0 to below 2**64", ge=0, lt=2**64)]


@dataclass_transform(frozen_default=True)
class Settings:
    """One gin scope. Each subclass becomes a frozen dataclass, whose annotations are checked.

    The scope's name is that of the class, without any "Settings" at its end. The class variables below name
    those of its parameters that the rest of the trainer must treat specially.
    """

    # They change how records are encoded, so they are part of the token cache's key.
    affect_encoding: ClassVar[tuple[str, ...]] = ()
    # They change predictions, so an export records them for `trainer.load`.
    affect_predictions: ClassVar[tuple[str, ...]] = ()
    # They do not change what is learnt, so they may differ when a run resumes.
    may_change_on_resume: ClassVar[tuple[str, ...]] = ()
    # They must fit within Data.max_length, so --mode=check unsets them when it shortens the rows.
    depend_on_length: ClassVar[tuple[str, ...]] = ()
    # Each names a second checkpoint, and has a parameter NAME_revision beside it.
    name_models: ClassVar[tuple[str, ...]] = ()
    # Whether the other modes ignore the whole scope, so that one gin file can serve them all.
    is_training_only: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @classmethod
    def gin_name(cls) -> str:
        scope = next(kind for kind in cls.__mro__ if Settings in kind.__bases__)
        return scope.__name__.removesuffix("Settings")

    def opens_models(self, task: Any, mode: str) -> bool:
        """Whether a job of that Run.task, in that mode, opens the checkpoints of `name_models`."""
        return True

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value is field.default or has_type(list(value) if type(value) is tuple else value, field.type):
                continue
            is_too_large = isinstance(value, int | float) and not abs(value) <= _LARGEST_FLOAT32
            limit = f" No number may pass {_LARGEST_FLOAT32:g}." if is_too_large else ""
            expected = describe_type(field.type, GIN_WORDS)
            raise UserError(f"{self.gin_name()}.{field.name} is {value!r}, but must be {expected}.{limit}")
