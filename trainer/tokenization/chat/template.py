"""Chooses a job's chat template, and turns conversations into text with it."""

import atexit
import contextlib
import datetime
import functools
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Any

from trainer import storage
from trainer.data.formats.chat import Conversation, Message, make_turn
from trainer.errors import UserError
from trainer.hub.pretrained import Pretrained
from trainer.tokenization.chat import template_worker

# Replaces "</think>" in a reply whose reasoning the template would remove. `render` restores the tag.
HIDDEN_THOUGHT_END = "e7c1a94b0d5f4e38"
PROBE = "Some other words"
_MAX_TEMPLATE_CHARACTERS = 2**20
_REMEDY = "Correct it, or give another in Data.chat_template."
_WORKER_ENVIRONMENT = {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"}


class Refusal(UserError):
    """The template rejects these messages, though it may accept others."""


def _read_template(path: str) -> str:
    """A file that is too long is read only far enough to be refused."""
    try:
        with storage.reading(os.path.expanduser(path)) as file, file.open(encoding="utf-8-sig") as stream:
            return stream.read(_MAX_TEMPLATE_CHARACTERS + 1)
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Data.chat_template must be a Jinja template or a UTF-8 file with one, but {path} "
            f"cannot be read: {error}"
        ) from error


def replace_template(source: Pretrained, setting: str) -> None:
    """Gives the tokenizer, and so the export, the template of `Data.chat_template`."""
    template = setting if "{{" in setting or "{%" in setting else _read_template(setting)
    if not template.strip():
        raise UserError(f"{setting} is empty. Name a file with a Jinja template in Data.chat_template.")
    # The digest is cached on first use. It identifies the checkpoint, so it must cover the stored template.
    _ = source.tokenizer_digest
    source.tokenizer.chat_template = template


def _as_parts(message: Message) -> Message:
    if message.get("content") is None:
        return message
    return message | {"content": [{"type": "text", "text": message["content"]}]}


class _Worker:
    """The one `template_worker` process, which is started when it is first needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self._stop)

    def _start(self) -> "subprocess.Popen[str]":
        return subprocess.Popen(
            [sys.executable, "-P", template_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | _WORKER_ENVIRONMENT,
            start_new_session=True,  # Ctrl-C is for the trainer.
        )

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def ask(self, request: str) -> dict[str, Any]:
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            answer = ""
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                answer = process.stdout.readline()
            finally:
                if not answer:  # After an interrupt, a late answer would be taken for the next one.
                    self._stop()
        if answer:
            return json.loads(answer)
        if process.returncode == -signal.SIGPROF:
            return {"fault": "is still running after seconds, so it may never end"}
        return {"fault": f"ended the process that renders it, with status {process.returncode}"}


_worker = _Worker()


class Renderer:
    """Writes what the tokenizer's `apply_chat_template` would, on a fixed date."""

    def __init__(self, hf_tokenizer: Any, variables: dict[str, Any], date: str | None) -> None:
        self.hf_tokenizer = hf_tokenizer
        self.variables = variables
        self.date = date or datetime.date.today().isoformat()
        self._special_tokens = hf_tokenizer.special_tokens_map

    def mentions(self, word: str) -> bool:
        return word in str(self.hf_tokenizer.chat_template)

    def cache_key(self) -> list[Any]:
        """Everything that the rendered text depends on, apart from the conversation."""
        date = self.date if self.mentions("strftime_now") else None
        return [self.hf_tokenizer.chat_template, self._special_tokens, self.variables, date]

    def _choose_template(self, variables: dict[str, Any], where: str) -> str:
        if not self.hf_tokenizer.chat_template:
            raise Refusal(
                f"{where} holds messages or conversations, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned checkpoint, Data.chat_template, or prompt and target columns."
            )
        try:
            template = self.hf_tokenizer.get_chat_template(tools=variables.get("tools"))
        except ValueError as error:
            raise Refusal(
                f"{where}: the model has no default chat template. Set Data.chat_template."
            ) from error
        if not isinstance(template, str) or len(template) > _MAX_TEMPLATE_CHARACTERS:
            raise UserError(
                f"The chat template is not a text of at most {_MAX_TEMPLATE_CHARACTERS:,} characters. "
                f"{_REMEDY}"
            )
        return template

    def _ask(self, conversation: Conversation, where: str, as_parts: bool, **options: bool) -> dict[str, Any]:
        variables = self._special_tokens | self.variables | conversation.variables
        request = {
            "template": self._choose_template(variables, where),
            "date": self.date,
            "messages": list(map(_as_parts, conversation.messages)) if as_parts else conversation.messages,
            "variables": variables | options,
        }
        try:
            line = json.dumps(request, default=str)
        except (TypeError, ValueError, RecursionError) as error:
            raise Refusal(f"{where}: these messages are not plain data: {error}") from error
        answer = _worker.ask(line)
        if "fault" in answer:
            subject = f"{where}: the" if where else "The"
            raise UserError(f"{subject} chat template {answer['fault']}. {_REMEDY}")
        if "refusal" in answer:
            given = "".join(f" and {name}" for name in conversation.variables)
            raise Refusal(f"{where}: the chat template refuses these messages{given}: {answer['refusal']}")
        return answer

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether contents must be lists of parts, as some multimodal models' templates require."""
        for as_parts in (False, True):
            with contextlib.suppress(Refusal):
                if PROBE in self._ask(make_turn("user", PROBE), "", as_parts)["text"]:
                    return as_parts
        return False

    def render(self, conversation: Conversation, where: str, as_prompt: bool = False) -> str:
        answer = self._ask(conversation, where, self._needs_parts, add_generation_prompt=as_prompt)
        return answer["text"].replace(HIDDEN_THOUGHT_END, "</think>")

    def find_marked(self, conversation: Conversation, where: str) -> list[tuple[int, int]]:
        """The spans of the text that the template's own {% generation %} blocks write."""
        if not self.mentions("endgeneration"):
            return []
        answer = self._ask(conversation, where, self._needs_parts, return_assistant_tokens_mask=True)
        if HIDDEN_THOUGHT_END in answer["text"]:
            return []  # Restoring the tag shifts the text, so these spans would be wrong.
        return [(start, end) for start, end in answer["marked"]]

    def try_render(self, conversation: Conversation, as_prompt: bool = False) -> str:
        """The text, or an empty one if the template refuses these messages."""
        try:
            return self.render(conversation, "", as_prompt)
        except Refusal:
            return ""
