"""What Workspace calls until it enters every file in the manifest. The manifest is rebuilt until then."""

from collections.abc import Iterable

from trainer.outputs.manifest import Manifest


class Ownership(Manifest):
    refuse_strangers = Manifest.refuse_for_mode
    store_ledger = Manifest.save_if_rebuilt

    def _is_up_to_date(self) -> bool:
        return False

    def refuse_strangers_under(self, names: Iterable[str]) -> None:
        Ownership(self.config).refuse_foreign_files(names)
