"""The text of a record, and markers that show which part of a prompt came from which field."""

Text = str | tuple[str, str]

# Unicode reserves these noncharacters for a program's own use.
CONTEXT = "\ufdd0"
REQUEST = "\ufdd1"
SYSTEM = "\ufdd2"
CLOSE = "\ufdd3"


class ComposedText(str):
    """A prompt that was joined from parts. `marked` is a copy with markers round each, for truncation."""

    marked: str

    @classmethod
    def of(cls, text: str, marked: str) -> "ComposedText":
        composed = cls(text)
        composed.marked = marked
        return composed


def mark_text(text: str, kind: str) -> str:
    """Puts markers round a text, inside any outer white space, since a template may trim that."""
    if isinstance(text, ComposedText):
        return text.marked
    core = text.strip()
    return text.replace(core, kind + core + CLOSE, 1) if core else text
