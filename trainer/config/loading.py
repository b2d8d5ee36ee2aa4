"""Gin files and bindings to a `Config`, and back to text."""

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

from trainer import storage
from trainer.callbacks import Callback, MLflow
from trainer.config import Config, Hardware, gin_state
from trainer.config.secrets import Secrets, Unresolved
from trainer.errors import UserError, suggestion
from trainer.redaction import mask_message

_SCOPES = {scope.gin_name() for scope in Config().scopes}
# The scopes are not registered with gin, where their names would hide those of a program's own classes.
with gin_state.unlocked():
    gin.register(MLflow, module="trainer")
_PACKAGE = Path(__file__).parents[1]


def _is_configurable(selector: str) -> bool:
    try:
        gin.get_configurable(selector)
    except (ValueError, KeyError):
        return False
    return True


class _Statement(NamedTuple):
    parsed: Any
    text: str
    where: str

    @property
    def is_import(self) -> bool:
        return isinstance(self.parsed, config_parser.ImportStatement)

    @property
    def scope(self) -> str | None:
        """Which of our scopes it binds a parameter of, if any."""
        if self.is_import or not self.parsed.arg_name:
            return None
        name = self.parsed.selector.removeprefix("trainer.")
        return name if name in _SCOPES else None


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


def _statements(text: str, source: str, chain: tuple[str, ...]) -> Iterator[_Statement]:
    """Each statement with its own text and place, includes followed."""
    lines = text.replace("\r\n", "\n").split("\n")
    try:
        statements = list(config_parser.ConfigParser("\n".join(lines), Unresolved()))
    except Exception as error:  # gin lets the tokenizer's and the literal parser's errors through
        raise UserError(
            f"{source} is not valid gin: {str(error).strip().splitlines()[0]}\n"
            "Text needs quotes inside the shell's own, as in --gin_param='Data.train=\"train.csv\"'."
        ) from error
    in_block = False
    for statement, following in zip(statements, [*statements[1:], None], strict=False):
        first = statement.location.line_num
        own = "\n".join(lines[first - 1 : following.location.line_num - 1 if following else None])
        in_block = isinstance(statement, config_parser.BlockDeclaration) or (in_block and own[:1].isspace())
        if isinstance(statement, config_parser.IncludeStatement):
            yield from _statements_of_file(statement.filename, chain)
        elif not isinstance(statement, config_parser.BlockDeclaration):
            whole = f"{statement.selector}.{own.strip()}" if in_block else own.strip()
            yield _Statement(statement, whole, f"{source} line {first}" if chain else source)


def _statements_of_file(path: str, chain: tuple[str, ...] = ()) -> Iterator[_Statement]:
    found, text = _read(path, chain[-1] if chain else None)
    if found in chain:
        raise UserError(f"The gin file {found} includes itself.")
    return _statements(text, found, (*chain, found))


def load_config(
    files: Sequence[str] = (),
    parameters: Sequence[str] = (),
    before_import: Callable[[Hardware], None] | None = None,
) -> Config:
    """The config that gin files and `Scope.name=value` bindings give. Later ones win.

    `before_import` runs before any of the user's modules is imported, as those may import TensorFlow.
    """
    statements = [each for path in files for each in _statements_of_file(path)]
    for text in parameters:
        statements += _statements(text, f"--gin_param={mask_message(text)}", ())
    imports = [each.text.splitlines()[0] for each in statements if each.is_import]
    if before_import and imports:
        hardware = [each.text for each in statements if each.scope == "Hardware" and "%" not in each.text]
        with gin_state.restoring_bindings():
            before_import(load_config([], hardware).hardware)

    with gin_state.unlocked():
        for statement in statements:
            if statement.is_import:
                _parse(statement)
        with gin_state.restoring_bindings():
            config = _build_config([each for each in statements if not each.is_import])
    gin_state.withdraw_statements()
    put_in_force(config)
    return dataclasses.replace(config, imports=tuple(dict.fromkeys(imports)))


def _build_config(statements: list[_Statement]) -> Config:
    gin_state.withdraw_statements()
    values: dict[str, Any] = {}
    for statement in statements:
        value = _parse(statement)
        if statement.scope:
            values[f"{statement.scope}.{statement.parsed.arg_name}"] = value
    own = [each for each in statements if not each.scope]
    names = {_name_of(each.parsed) for each in own if each.parsed.arg_name}
    # What the program itself has bound for its task is part of the job, and must be recorded with it.
    inherited = {
        name: value
        for name, value in gin_state.list_bindings_of(list(values.values())).items()
        if not any(_strip_module(name) == _strip_module(stated) for stated in names)
    }
    return dataclasses.replace(
        _evaluate_parameters(values),
        own_bindings=tuple((name, _own_value(name)) for name in sorted({*names, *inherited})),
        own_statements=(
            *(f"{name} = {value!r}" for name, value in inherited.items()),
            *(each.text for each in own),
        ),
    )


def list_bound_parameters(parameters: Sequence[str]) -> set[str]:
    """The gin names of those of our parameters that the bindings set, whatever their values."""
    statements = [each for text in parameters for each in _statements(text, text, ())]
    return {f"{each.scope}.{each.parsed.arg_name}" for each in statements if each.scope}


def put_in_force(config: Config) -> None:
    """gin has one set of bindings a process. A config that another has displaced brings its own back."""
    if config.own_statements is not None:
        gin_state.apply_statements(config.own_statements)


def _parse(statement: _Statement) -> Any:
    """Returns the value for one of our scopes. Any other statement is carried out by gin."""
    if statement.is_import:
        if "" not in sys.path:
            sys.path.append("")  # a user's module beside the command, as with python -m
    elif statement.parsed.arg_name:
        _check_name(statement.parsed, statement.where)
    parse = gin_state.parse_bound_value if statement.scope else gin.parse_config
    try:
        return parse(statement.text)
    except (ValueError, ImportError, SyntaxError) as error:
        raise UserError(f"{statement.where}: {str(error).strip().splitlines()[0]}") from error


def _evaluate_parameters(values: dict[str, Any]) -> Config:
    try:
        return Config().with_parameters(copy.deepcopy(values))
    except (ValueError, TypeError) as error:
        macro = re.search(r"in scope '(.+?)'", str(error))
        raise UserError(f"The macro %{macro[1]} has no value." if macro else str(error)) from error


def _name_of(binding: config_parser.BindingStatement) -> str:
    return f"{binding.scope}/{binding.selector}.{binding.arg_name}".removeprefix("/")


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


def _spell_macros(config: Config) -> dict[str, str]:
    parsed = [each.parsed for text in config.own_statements or () for each in _statements(text, "", ())]
    macros = [each for each in parsed if not each.arg_name]
    return {f"{each.scope}/{each.selector}".removeprefix("/"): repr(each.value) for each in macros}


def find_secrets(config: Config) -> Secrets:
    return Secrets(_spell_bindings(config), _spell_macros(config))


def spelled_settings(config: Config) -> dict[str, str]:
    """Our parameters, defaults included, and then the user's own, with every secret masked."""
    return find_secrets(config).mask(_spell_bindings(config))


def bindings_of_the_job(config: Config) -> dict[str, str]:
    """The user's own bindings, but for secrets and callbacks', which change nothing that is learnt."""
    callbacks = {spelled(each).strip("@()") for each in config.run.callbacks or ()} | {MLflow.__name__}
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
    macros = _spell_macros(config) if config.own_bindings else {}
    return _write_gin(config.imports, _spell_bindings(config) | macros)


def masked_text(config: Config) -> str:
    """The config for people to read and share."""
    return _write_gin(config.imports, spelled_settings(config))
