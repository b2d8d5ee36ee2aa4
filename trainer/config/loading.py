"""Gin files and bindings to a `Config`, and back to text."""

import contextlib
import copy
import dataclasses
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gin
from gin import config_parser
from more_itertools import always_iterable

from trainer import storage
from trainer.callbacks import Callback
from trainer.callbacks.mlflow import MLflow
from trainer.callbacks.wandb import WandB
from trainer.config import Config, Hardware, gin_state
from trainer.config.parameters import Parameters, split_parameters
from trainer.config.references import Unresolved, resolve_references
from trainer.config.secrets import Secrets
from trainer.errors import UserError, suggestion
from trainer.redaction import mask_message

PathName = str | os.PathLike[str]

_TRACKERS = (MLflow, WandB)
_SCOPES = {scope.gin_name() for scope in Config().scopes}
# The scopes are not registered with gin, where their names would hide those of a program's own classes.
with gin_state.unlocked():
    for _tracker in _TRACKERS:
        gin.register(_tracker, module="trainer")
_PACKAGE = Path(__file__).parents[1]


def _is_configurable(selector: str) -> bool:
    try:
        gin.get_configurable(selector)
    except (ValueError, KeyError):
        return False
    return True


@dataclasses.dataclass(frozen=True)
class _Binding:
    """A value for a parameter or a macro. Its references have not been looked up yet."""

    parsed: config_parser.BindingStatement
    where: str

    @property
    def name(self) -> str:
        scope, selector, parameter = self.parsed[:3]
        return f"{scope}/{selector}.{parameter}".strip("/.")

    @property
    def is_ours(self) -> bool:
        return bool(self.parsed.arg_name) and self.parsed.selector.removeprefix("trainer.") in _SCOPES

    @property
    def text(self) -> str:
        return f"{self.name} = {self.parsed.value!r}"


class _Import(NamedTuple):
    text: str
    where: str


def shipped(path: str) -> str:
    """A path under gin/ that is not in the working folder means the package's own copy."""
    if path.startswith("gin/") and not Path(path).exists():
        for root in (_PACKAGE / "gin_files", _PACKAGE.parent / "gin"):
            if (own := root / path.removeprefix("gin/")).exists():
                return str(own)
    return path


def shipped_files() -> list[str]:
    root = Path(shipped("gin/quickstart.gin")).parent
    return [f"gin/{file.relative_to(root)}" for file in sorted(root.rglob("*.gin"))]


def _read(path: str, beside: str | None) -> tuple[str, str]:
    folder, _, _ = (beside or "").rpartition("/")
    for candidate in filter(None, [shipped(os.path.expanduser(path)), folder and storage.join(folder, path)]):
        try:
            return candidate, storage.read_bytes(candidate).decode("utf-8-sig")
        except FileNotFoundError:
            continue
        except (OSError, UnicodeDecodeError) as error:
            raise UserError(f"Cannot read the gin file {candidate}: {error}") from error
    raise UserError(f"The gin file {path} does not exist. {suggestion(path, shipped_files())}")


def _refuse_clash(statement: config_parser.BindingStatement, where: str) -> None:
    """If a user's class has the scope's name and this parameter, nothing says which is meant."""
    scope = statement.selector
    try:
        gin.config.ParsedBindingKey.parse(f"{scope}.{statement.arg_name}")
    except ValueError:
        return
    except KeyError:  # Several of the user's classes have that name.
        pass
    raise UserError(
        f"{where}: {scope} is a scope of this trainer, and also a class or function of yours that takes "
        f"{statement.arg_name}. Rename yours, such as to My{scope}, in its code and in its bindings."
    )


def _check_name(statement: config_parser.BindingStatement, where: str) -> None:
    scope = statement.selector.removeprefix("trainer.")
    name = statement.arg_name
    every = list(Config().parameters())
    is_ours = scope in _SCOPES
    if statement.selector in _SCOPES:
        _refuse_clash(statement, where)
    if is_ours and statement.scope:
        raise UserError(f"{where}: {scope}.{name} takes no scope. Remove '{statement.scope}/'.")
    if f"{scope}.{name}" in every if is_ours else _is_configurable(statement.selector):
        return
    elsewhere = [each for each in every if each.endswith(f".{name}")]
    siblings = [each for each in every if each.startswith(f"{scope}.")]
    hint = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(f"{scope}.{name}", siblings or every)
    raise UserError(f"{where}: there is no parameter {scope}.{name}. {hint}")


def _parse_text(text: str, source: str, chain: tuple[str, ...] = ()) -> Iterator[_Binding | _Import]:
    """Follows includes. `chain` holds the files that led here. Nothing is imported or bound yet."""
    try:
        statements = list(config_parser.ConfigParser(text.replace("\r\n", "\n"), Unresolved()))
    except Exception as error:  # gin lets the tokenizer's and the literal parser's errors through
        raise UserError(
            f"{source} is not valid gin: {str(error).strip().splitlines()[0]}\n"
            "Text needs quotes inside the shell's own, as in --gin_param='Data.train=\"train.csv\"'."
        ) from error
    for statement in statements:
        where = f"{source} line {statement.location.line_num}" if chain else source
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _parse_file(statement.filename, chain)
        elif isinstance(statement, config_parser.ImportStatement):
            yield _Import(statement.format(), where)
        elif isinstance(statement, config_parser.BindingStatement):
            yield _Binding(statement, where)


def _parse_file(path: str, chain: tuple[str, ...] = ()) -> Iterator[_Binding | _Import]:
    found, text = _read(path, chain[-1] if chain else None)
    if found in chain:
        raise UserError(f"The gin file {found} includes itself.")
    return _parse_text(text, found, (*chain, found))


@contextlib.contextmanager
def _reporting_at(where: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, SyntaxError) as error:
        raise UserError(f"{where}: {str(error).strip().splitlines()[0]}") from error


def load_config(
    files: PathName | Sequence[PathName] = (),
    parameters: Parameters = (),
    before_import: Callable[[Hardware], None] | None = None,
) -> Config:
    """The config that gin files give, with `Scope.name=value` bindings or a dict of values. Later ones win.

    `before_import` runs before any of the user's modules is imported, as those may import TensorFlow.
    """
    statements = [each for path in always_iterable(files) for each in _parse_file(os.fspath(path))]
    texts, values = split_parameters(parameters)
    for text in texts:
        statements += _parse_text(text, f"--gin_param={mask_message(text)}")
    imports = [each for each in statements if isinstance(each, _Import)]
    bindings = [each for each in statements if isinstance(each, _Binding)]
    if before_import and imports:
        hardware = [each for each in bindings if each.is_ours and each.parsed.selector.endswith("Hardware")]
        before_import(_build_config([each for each in hardware if "%" not in each.text], values).hardware)

    if imports and "" not in sys.path:
        sys.path.append("")  # A user's module may lie beside the command, as with python -m.
    for statement in imports:
        with gin_state.unlocked(), _reporting_at(statement.where):
            gin.parse_config(statement.text)
    config = _build_config(bindings, values)
    gin_state.withdraw_statements()
    put_in_force(config)
    return dataclasses.replace(config, imports=tuple(dict.fromkeys(each.text for each in imports)))


@gin_state.unlocked()
@gin_state.restoring_bindings()
def _build_config(bindings: list[_Binding], given: dict[str, Any]) -> Config:
    gin_state.withdraw_statements()
    values: dict[str, Any] = {}
    for binding in bindings:
        if binding.parsed.arg_name:
            _check_name(binding.parsed, binding.where)
        with _reporting_at(binding.where):
            if binding.is_ours:
                values[binding.name.removeprefix("trainer.")] = resolve_references(binding.parsed.value)
            else:
                gin.parse_config(binding.text)
    own = [each for each in bindings if not each.is_ours]
    names = {each.name for each in own if each.parsed.arg_name}
    values = {name: value for name, value in values.items() if name not in given}
    # What the program itself has bound for its task is part of the job, and must be recorded with it.
    inherited = {
        name: value
        for name, value in gin_state.list_bindings_of([*values.values(), *given.values()]).items()
        if not any(_strip_module(name) == _strip_module(stated) for stated in names)
    }
    return dataclasses.replace(
        _evaluate_parameters(values).with_parameters(given),
        own_bindings=tuple((name, _own_value(name)) for name in sorted({*names, *inherited})),
        own_macros=tuple((each.name, repr(each.parsed.value)) for each in own if not each.parsed.arg_name),
        own_statements=(
            *(f"{name} = {value!r}" for name, value in inherited.items()),
            *(each.text for each in own),
        ),
    )


def list_bound_parameters(parameters: Parameters) -> set[str]:
    """The gin names of those of our parameters that are set, whatever their values."""
    texts, values = split_parameters(parameters)
    bindings = [each for text in texts for each in _parse_text(text, text) if isinstance(each, _Binding)]
    return {each.name.removeprefix("trainer.") for each in bindings if each.is_ours} | set(values)


def put_in_force(config: Config) -> None:
    """gin has one set of bindings a process. A config that another has displaced brings its own back."""
    if config.own_statements is not None:
        gin_state.apply_statements(config.own_statements)


def _evaluate_parameters(values: dict[str, Any]) -> Config:
    try:
        return Config().with_parameters(copy.deepcopy(values))
    except (ValueError, TypeError) as error:
        macro = re.search(r"in scope '(.+?)'", str(error))
        raise UserError(f"The macro %{macro[1]} has no value." if macro else str(error)) from error


def _strip_module(name: str) -> list[str]:
    return name.split(".")[-2:]


def _own_value(name: str) -> str:
    value = gin.query_parameter(name)
    while re.fullmatch(r"%[\w./]+", repr(value)):
        value = gin.query_parameter(repr(value))
    return repr(value)


def spelled(value: Any) -> str:
    """A value as gin reads it."""
    if isinstance(value, Callback):
        return f"@{type(value).__name__}()"
    if isinstance(value, list | tuple) and any(
        callable(each) or isinstance(each, Callback) for each in value
    ):
        return f"[{', '.join(map(spelled, value))}]"
    if callable(value):
        return f"@{getattr(value, '__name__', value)}"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else ascii(value)
    return repr(list(value) if isinstance(value, tuple) else value)


def _spell_bindings(config: Config) -> dict[str, str]:
    """Our parameters, defaults included, and then the user's own."""
    return {name: spelled(value) for name, value in config.parameters().items()} | dict(config.own_bindings)


def find_secrets(config: Config) -> Secrets:
    return Secrets(_spell_bindings(config), dict(config.own_macros))


def spelled_settings(config: Config) -> dict[str, str]:
    """Our parameters, defaults included, and then the user's own, with every secret masked."""
    return find_secrets(config).mask(_spell_bindings(config))


def bindings_of_the_job(config: Config) -> dict[str, str]:
    """The user's own bindings, but for secrets and callbacks', which change nothing that is learnt."""
    callbacks = {spelled(each).strip("@()") for each in config.run.callbacks or ()}
    callbacks |= {tracker.__name__ for tracker in _TRACKERS}
    own = {name: value for name, value in config.own_bindings if re.split("[./]", name)[-2] not in callbacks}
    return find_secrets(config).drop(own)


def _write_gin(imports: Sequence[str], bindings: dict[str, str]) -> str:
    lines = list(imports)
    previous = None
    for name, text in bindings.items():
        if (scope := name.rpartition(".")[0]) != previous and lines:
            lines.append("")
        lines.append(f"{name} = {text}")
        previous = scope
    return "\n".join(lines) + "\n"


def resolved_text(config: Config) -> str:
    """A gin file that gives this config again, secrets included."""
    # The user's own values may have macros within them, and a macro's name may mark a secret.
    macros = dict(config.own_macros) if config.own_bindings else {}
    return _write_gin(config.imports, _spell_bindings(config) | macros)


def masked_text(config: Config) -> str:
    """The config for people to read and share."""
    return _write_gin(config.imports, spelled_settings(config))
