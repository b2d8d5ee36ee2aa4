"""Finds passwords and access tokens, by a setting's name or by their form, and masks them."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import unquote

MASK = "***"

_PASSWORD = re.compile(r"passw(or)?d|passphrase|passcode|secret(?!ar)|credential|authorization|webhook")
_PASSWORD_ENDINGS = {"auth", "bearer", "cookie", "cookies", "creds", "pass", "pw", "pwd"}
_CREDENTIAL = re.compile(
    "(access|account|api|app|auth|aws|bearer|bot|client|encryption|github|gitlab|hf|hub|huggingface|licen[cs]e"
    "|openai|private|refresh|sas|service|session|signing|slack|ssh|subscription|tracking|wandb)(key|token)"
)
# A name with such an ending, as in password_file, says where a secret is or what it is like.
_ABOUT_A_SECRET = re.compile(r"class|column|dir|env|field|file|ids?|label|length|name|path|tag|type|var")
# In NLP most tokens belong to a vocabulary and most keys to a record, as in pad_token and label_key.
_ROLE = re.compile(
    "answer|bos|cls|end|eos|eot|id|image|input|label|mask|metric|output|pad|padding|prompt|sep|separator"
    "|sort|special|start|stop|target|text|unk|unknown"
)
_SPECIAL_TOKEN = re.compile(r"\s*[<\[].*[>\]]\s*", re.DOTALL)
_FIELD_NAME = re.compile(r"[A-Za-z_./]+\d{0,2}")
_SHORTEST_CREDENTIAL = 8
_SHORTEST_REPLACED = 4  # A shorter secret would be found in unrelated text.

# In each of these, the first group is the secret.
_SECRET_PATTERNS = [
    re.compile(r"://[^\s:/@]*:(?!\d+/)([^\s'\"]+)@"),
    re.compile(r"https?://([^\s:/@'\"]+):?@"),
    re.compile(r"[?&](?:[\w-]*signature|sig|key|code)=([^\s&#'\"]+)", re.IGNORECASE),
    re.compile(r"(?:hooks\.slack\.com/\w+|/api/webhooks|webhook\.office\.com)/([^\s'\"]+)"),
    re.compile(r"/bot(\d+:[\w-]+)"),
    re.compile(r"(?:\bBearer|(?i:authorization): \w+) ([\w.~+/=-]{6,})"),
    re.compile(r"\b((?:hf|gh[opsur]|github_pat)_(?=[a-z_]*[A-Z\d])\w{30,}|(?:sk|xox[a-z]|glpat)-[\w-]{20,})"),
    re.compile(r"\b(A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]+)"),
    re.compile(r"PRIVATE KEY-----(.+?)-----END", re.DOTALL),
]
# name=value, "name": "value", --name value, or an HTTP header. The value may hold further pairs.
_PAIR = re.compile(
    r"""(?<![\w.-])(?:
        ([\w.-]+)["']?\s*[:=]\s*(?=(?:"([^"]+)"|'([^']+)'))
        | (?:([\w.-]+)= | (--[\w-]+)\ | (\w+-[\w-]+):\ )(?=([^\s&;,"']{1,4096}))
    )""",
    re.VERBOSE,
)


def is_secret(name: str, value: Any) -> bool:
    """Whether a setting of this name holds a secret. `pad_token` and `max_new_tokens` do not."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name.rpartition(".")[2])]
    if not (words and value) or _ABOUT_A_SECRET.fullmatch(words[-1]):
        return False
    if type(value) is int:
        return bool(_PASSWORD.match(words[-1]))
    if not isinstance(value, str | bytes | list | tuple | dict):
        return False
    joined = "".join(words)
    if _PASSWORD.search(joined) or _CREDENTIAL.search(joined) or words[-1] in _PASSWORD_ENDINGS:
        return True
    return isinstance(value, str) and _is_secret_token_or_key(words, value)


def _is_secret_token_or_key(words: list[str], value: str) -> bool:
    """Where the name does not say what kind of token or key it is, the value decides."""
    *qualifiers, noun = words
    if any(map(_ROLE.fullmatch, qualifiers)) or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if words == ["token"]:
        return True
    if len(value) < _SHORTEST_CREDENTIAL or len(value.split()) > 1:
        return False
    return noun == "token" or (noun == "key" and not _FIELD_NAME.fullmatch(value))


def _find_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _SECRET_PATTERNS:
        yield from (found.span(1) for found in pattern.finditer(text))
    for found in _PAIR.finditer(text):
        name, value = (group for group in range(1, _PAIR.groups + 1) if found[group] is not None)
        if is_secret(found[name], found[value]):
            yield found.span(value)


def _mask_patterns(text: str, found: set[str]) -> str:
    pieces = []
    done = 0
    for start, end in sorted(_find_spans(text)):
        found |= {text[start:end], unquote(text[start:end])}
        if start >= done:
            pieces += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _list_texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _list_texts(list(value.values()))
    if isinstance(value, list | tuple):
        return [text for item in value for text in _list_texts(item)]
    return [str(value), str(value).removeprefix("Bearer ")] if isinstance(value, str | int) else []


def _name_item(sequence: list | tuple, index: int) -> str:
    """Returns an item's name: the flag before it, or the first half of a pair such as an HTTP header."""
    before = sequence[index - 1] if index else None
    if not isinstance(before, str):
        return ""
    is_pair = isinstance(sequence, tuple) and len(sequence) == 2
    return before if is_pair or before.startswith("--") else ""


def mask_value(name: str, value: Any, found: set[str], known: Collection[str] = ()) -> Any:
    """A setting's value with its secrets masked at any depth. They are added to `found`.

    A string that is among `known` is a secret under any name.
    """
    if is_secret(name, value) or (isinstance(value, str) and value in known):
        found.update(_list_texts(value))
        return MASK
    if isinstance(value, str):
        return _mask_patterns(value, found)
    if isinstance(value, dict):
        # A number under the key "password" is a class's id or weight.
        return {
            mask_value("", key, found): mask_value("" if type(item) is int else str(key), item, found, known)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        names = [_name_item(value, index) for index in range(len(value))]
        return type(value)(mask_value(*named, found, known) for named in zip(names, value, strict=True))
    return value


def mask_known(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_CREDENTIAL:
            text = text.replace(secret, MASK).replace(repr(secret)[1:-1], MASK)
        elif len(secret) >= _SHORTEST_REPLACED:
            text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return text


def _find_in_environment() -> set[str]:
    found: set[str] = set()
    for name, value in os.environ.items():
        if not os.path.isabs(value):  # PWD is no password, and a key file's path is no key.
            mask_value(name, value, found)
    return {secret for secret in found if len(secret) >= _SHORTEST_CREDENTIAL}


def mask_message(text: str, secrets: Collection[str] = ()) -> str:
    """An error's text without `secrets`, those of the environment, or anything that has a secret's form."""
    return _mask_patterns(mask_known(text, {*secrets, *_find_in_environment()}), set())
