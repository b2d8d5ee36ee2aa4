"""Gin files and bindings to a `Config`, and back to text."""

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
from trainer.config import Config, Hardware, Scope
from trainer.errors import UserError, suggestion

_SCOPES: dict[str, tuple[str, type[Scope]]] = {
    type(field.default).__name__: (field.name, type(field.default))
    for field in dataclasses.fields(Config)
    if isinstance(field.default, Scope)
}
# The first release lacked these, so a user's own class may have such a name. It keeps the name and its
# bindings, and ours is then reached as `trainer.Embedding`. Hence gin knows ours by another.
_YIELDING = ("Embedding", "Preference", "Distillation", "Export", "Compare")
_GIN_NAMES = {name: f"{name}Scope" if name in _YIELDING else name for name in _SCOPES}
for _name, (_, _scope) in _SCOPES.items():
    gin.register(_GIN_NAMES[_name], module="trainer")(_scope)
gin.register(MLflow, module="trainer")
_PACKAGE = Path(__file__).parent
_in_force: tuple[str, ...] | None = None  # the `own_statements` of the config that gin holds now


def _is_configurable(selector: str) -> bool:
    try:
        gin.get_configurable(selector)
    except (ValueError, KeyError):
        return False
    return True


def _is_users_own(selector: str) -> bool:
    return selector in _YIELDING and _is_configurable(selector)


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
        if self.is_import or not self.parsed.arg_name or _is_users_own(self.parsed.selector):
            return None
        name = self.parsed.selector.removeprefix("trainer.")
        return name if name in _SCOPES else None


def shipped(path: str) -> str:
    """A path under gin/ that is not in the working folder means the package's own copy."""
    if path.startswith("gin/") and not Path(path).exists():
        for root in (_PACKAGE / "gin_files", _PACKAGE.parent / "gin"):
            if (copy := root / path.removeprefix("gin/")).exists():
                return str(copy)
    return path


def shipped_files() -> list[str]:
    root = Path(shipped("gin/quickstart.gin")).parent
    return [f"gin/{file.relative_to(root)}" for file in sorted(root.rglob("*.gin"))]


class _Unresolved(config_parser.ParserDelegate):
    """Lets names be checked before any reference is looked up."""

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> str:
        return scoped_configurable_name

    def macro(self, macro_name: str) -> str:
        return macro_name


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


def _check_name(statement: config_parser.BindingStatement, where: str) -> None:
    scope = statement.selector.removeprefix("trainer.")
    name = statement.arg_name
    every = list(Config().parameters())
    is_ours = scope in _SCOPES and not _is_users_own(statement.selector)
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
        statements = list(config_parser.ConfigParser("\n".join(lines), _Unresolved()))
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
    global _in_force
    statements = [each for path in files for each in _statements_of_file(path)]
    statements += [each for text in parameters for each in _statements(text, f"--gin_param={text}", ())]
    imports = [each.text.splitlines()[0] for each in statements if each.is_import]
    if before_import and imports:
        hardware = [each.text for each in statements if each.scope == "Hardware" and "%" not in each.text]
        before_import(load_config([], hardware).hardware)

    _in_force = None
    gin.clear_config()
    for statement in statements:
        _parse(statement)
    own = [each for each in statements if not (each.scope or each.is_import)]
    own_names = {_name_of(each.parsed) for each in own if each.parsed.arg_name}
    config = Config(
        **_bound_scopes(),
        imports=tuple(dict.fromkeys(imports)),
        own_bindings=tuple((name, _own_value(name)) for name in sorted(own_names)),
        own_statements=tuple(each.text for each in own),
    )
    _in_force = config.own_statements
    return config


def put_in_force(config: Config) -> None:
    """gin has one set of bindings a process. A config that another has displaced brings its own back."""
    global _in_force
    if config.own_statements is None or config.own_statements == _in_force:
        return
    gin.clear_config()
    for text in config.own_statements:
        gin.parse_config(text)
    _in_force = config.own_statements


def _parse(statement: _Statement) -> None:
    if statement.is_import:
        if "" not in sys.path:
            sys.path.append("")  # a user's module beside the command, as with python -m
    elif statement.parsed.arg_name:
        _check_name(statement.parsed, statement.where)
    scope = statement.scope
    try:
        gin.parse_config(statement.text.replace(scope, _GIN_NAMES[scope], 1) if scope else statement.text)
    except (ValueError, ImportError, SyntaxError) as error:
        raise UserError(f"{statement.where}: {str(error).strip().splitlines()[0]}") from error


def _bound_scopes() -> dict[str, Any]:
    try:
        return {
            field: kind(**gin.get_bindings(f"trainer.{_GIN_NAMES[name]}"))
            for name, (field, kind) in _SCOPES.items()
        }
    except (ValueError, TypeError) as error:
        macro = re.search(r"in scope '(.+?)'", str(error))
        raise UserError(f"The macro %{macro[1]} has no value." if macro else str(error)) from error


def _name_of(binding: config_parser.BindingStatement) -> str:
    return f"{binding.scope}/{binding.selector}.{binding.arg_name}".removeprefix("/")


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


def spelled_settings(config: Config) -> dict[str, str]:
    """Our parameters, defaults included, and then the user's own."""
    ours = {
        "trainer." * _is_users_own(name.partition(".")[0]) + name: spelled(value)
        for name, value in config.parameters().items()
    }
    return ours | dict(config.own_bindings)


def bindings_of_the_job(config: Config) -> dict[str, str]:
    """The user's own bindings, but for those of callbacks, which change nothing that is learnt."""
    callbacks = {spelled(each).strip("@()") for each in config.run.callbacks or ()} | {MLflow.__name__}
    return {name: value for name, value in config.own_bindings if re.split("[./]", name)[-2] not in callbacks}


def resolved_text(config: Config) -> str:
    """A gin file that gives this config again."""
    lines = list(config.imports)
    previous = None
    for name, text in spelled_settings(config).items():
        if (scope := name.rpartition(".")[0]) != previous and lines:
            lines.append("")
        lines.append(f"{name} = {text}")
        previous = scope
    return "\n".join(lines) + "\n"
