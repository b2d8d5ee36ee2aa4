"""Limits far above real use, so that a broken file is refused before it fills the memory."""

from trainer.errors import UserError

RECORD_CHARACTERS = 32_000_000
BLANK_LINES = 2_000_000  # A spreadsheet may pad a table with up to 1,048,576.
JSON_DEPTH = 100
COLUMNS = 20_000
RECORD_BYTES = 4 * RECORD_CHARACTERS  # Of a row of Arrow or Parquet, which may also hold an image.
# Text packs to a third or a tenth of its size. A small file may pack as well as it likes.
EXPANSION = 200
EXPANDED_BYTES = 32_000_000


def too_long(where: str) -> UserError:
    remedy = "Split it into shorter records, or look there for a quote that is never closed."
    return UserError(f"{where}: a record is past the limit of {RECORD_CHARACTERS:,} characters. {remedy}")


def too_blank(where: str) -> UserError:
    limit = f"{BLANK_LINES:,} lines or {RECORD_CHARACTERS:,} characters"
    return UserError(f"{where}: empty rows go on past the limit of {limit}. Remove them.")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: nested past the limit of {JSON_DEPTH} levels.")


def check_expansion(unpacked: int, packed: int, where: str) -> None:
    if unpacked > max(EXPANDED_BYTES, EXPANSION * packed):
        raise UserError(
            f"{where} expands past the limit of {EXPANSION} times its size, so it is mostly repetition. "
            "If that is meant, save its rows without compression, as CSV or JSON Lines."
        )


def too_wide(where: str) -> UserError:
    return UserError(f"{where}: the table is past the limit of {COLUMNS:,} columns. Save one record a row.")
