"""A process that renders chat templates, within limits on its time and memory.

Jinja's sandbox keeps a template from files and from Python, but lets it loop or allocate without end. Only
the operating system can stop every form of that. Requests and answers are lines of JSON on the standard
streams. This file runs as a script and imports nothing of the trainer, so that it starts quickly.
"""

import datetime
import json
import resource
import signal
import sys
import types
from typing import Any

MOST_BYTES = 2**29
# The limits on time and on output size grow with the length of the conversation.
_BASE_SECONDS = 2
_CHARACTERS_PER_SECOND = 50_000
_BASE_CHARACTERS = 2**16
_MAX_GROWTH = 16
_MAX_MESSAGE_CHARACTERS = 300


def _render(library: Any, request: dict[str, Any], size: int) -> dict[str, Any]:
    """A "refusal" rejects these particular messages. A "fault" means that the template itself is broken."""
    import jinja2

    # Templates read the date through `strftime_now`, which transformers does not let a caller replace.
    library.datetime = types.SimpleNamespace(now=lambda: datetime.datetime.fromisoformat(request["date"]))
    try:
        (text,), marked = library.render_jinja_template(
            [request["messages"]], chat_template=request["template"], **request["variables"]
        )
    except jinja2.TemplateSyntaxError as error:
        return {"fault": f"is not valid Jinja at line {error.lineno}: {_describe(error)}"}
    except MemoryError:
        return {"fault": f"needs more than {MOST_BYTES >> 20} MB of memory"}
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        return {"refusal": _describe(error)}
    except Exception as error:  # A template's expressions can raise any error.
        return {"fault": f"fails with {type(error).__name__}: {_describe(error)}"}
    if len(text) > _BASE_CHARACTERS + _MAX_GROWTH * size:
        return {"fault": f"writes {len(text):,} characters for a conversation of {size:,}"}
    return {"text": text, "marked": marked[0] if marked else []}


def _describe(error: Exception) -> str:
    return str(error)[:_MAX_MESSAGE_CHARACTERS]


def _limit_memory() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = MOST_BYTES if hard == resource.RLIM_INFINITY else min(MOST_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def main() -> None:
    # A scheduler may signal every process of a job. This one ends when the trainer closes its input.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would spend seconds importing it.
    from transformers.utils import chat_template_utils

    _limit_memory()
    for line in sys.stdin:
        request = json.loads(line)
        size = len(line) - len(json.dumps(request["template"]))
        # This timer counts CPU time, so a busy machine does not set it off. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, _BASE_SECONDS + size / _CHARACTERS_PER_SECOND)
        answer = _render(chat_template_utils, request, size)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
