"""The passwords and access tokens among gin bindings. Values are read as text, so nothing is imported."""

from collections.abc import Mapping

from trainer.config.references import parse_value
from trainer.redaction import MASK, mask_known, mask_value


class Secrets:
    """Of one config. Bindings and macros are given by name, with their values as gin spells them."""

    def __init__(self, bindings: Mapping[str, str], macros: Mapping[str, str]) -> None:
        # With `Upload.login = %HUB_TOKEN`, only the macro's name says that this is a secret.
        self._of_macros: set[str] = set()
        for name, text in macros.items():
            mask_value(name, parse_value(text, macros), self._of_macros)
        self.values = set(self._of_macros)
        for name, text in bindings.items():
            mask_value(name, parse_value(text, macros), self.values)

    def _mask_binding(self, name: str, text: str) -> str:
        value = parse_value(text)
        masked = mask_value(name, value, set(), self._of_macros)
        return text if masked == value else repr(masked)

    def is_secret(self, name: str, text: str) -> bool:
        """Whether a binding's whole value is a secret. A URL or a dictionary may merely hold one."""
        return self._mask_binding(name, text) == repr(MASK)

    def drop(self, bindings: Mapping[str, str]) -> dict[str, str]:
        """Without the secret bindings, and with any secret within the others masked.

        The result stays the same when a secret is rotated.
        """
        kept = {name: text for name, text in bindings.items() if not self.is_secret(name, text)}
        return {name: self._mask_binding(name, text) for name, text in kept.items()}

    def mask(self, bindings: Mapping[str, str]) -> dict[str, str]:
        """Every binding, fit to be shown. A secret is also masked where another binding repeats it."""
        masked = {name: self._mask_binding(name, text) for name, text in bindings.items()}
        return {name: mask_known(text, self.values) for name, text in masked.items()}
