"""Goes when its importers have moved."""

from trainer.data.formats.fields import ChatFields, of_chats  # noqa: F401
