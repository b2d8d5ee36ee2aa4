"""The text of a record, and the marks that show which part of a prompt came from which field."""

Text = str | tuple[str, str]

# Unicode reserves these noncharacters for a program's own use.
CONTEXT = "\ufdd0"
REQUEST = "\ufdd1"
SYSTEM = "\ufdd2"
CLOSE = "\ufdd3"


class ComposedText(str):
    """A text that was put together from parts, and that keeps a copy with those parts marked."""

    marked: str

    @classmethod
    def of(cls, text: str, marked: str) -> "ComposedText":
        composed = cls(text)
        composed.marked = marked
        return composed


def mark_text(text: str, kind: str) -> str:
    """The marks go inside any outer white space, which a template may trim."""
    if isinstance(text, ComposedText):
        return text.marked
    core = text.strip()
    return text.replace(core, kind + core + CLOSE, 1) if core else text
