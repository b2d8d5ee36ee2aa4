"""Writes every worker's pieces of a checkpoint: each worker its own, or else the chief all of them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from more_itertools import constrained_batches

from trainer import storage
from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.array_files import Piece, write_file
from trainer.checkpoints.workers import Workers

# Bounds the local disk that a save to GCS needs, the work lost to a failed upload, and what the chief relays.
FILE_BYTES = 512 << 20

Pieces = dict[str, Piece]  # by the tensor's name
Files = dict[str, Any]  # the marker's entries, by the file's name


def share_folder(workers: Workers, folder: str, save_id: str) -> bool:
    """Whether every worker can write to the chief's folder. None writes to another folder of that name."""
    if workers.count == 1:
        return True
    probes = [
        storage.join(folder, checkpoint_format.probe_name(rank, save_id)) for rank in range(workers.count)
    ]

    def leave_probe() -> None:
        with storage.creating(probes[workers.rank]) as file:
            file.touch()

    def answer_probe() -> None:
        if not workers.is_chief and storage.exists(probes[0]):
            leave_probe()

    workers.run_on_chief(leave_probe)
    workers.try_on_all(answer_probe)
    # Only the chief's view counts. Through an overlay, a worker sees the chief's files but keeps its own.
    return workers.run_on_chief(lambda: all(map(storage.exists, probes)))


def write_pieces(workers: Workers, folder: str, save_id: str, pieces: Pieces, is_shared: bool) -> Files:
    """Empties `pieces`, so that their memory is freed file by file. Returns the entries on the chief."""
    sizes = {name: piece.values.nbytes for name, piece in pieces.items()}
    batches = constrained_batches(sizes, FILE_BYTES, get_len=sizes.__getitem__, strict=False)
    contents = {
        checkpoint_format.file_name(index * workers.count + workers.rank, save_id): names
        for index, names in enumerate(batches)
    }
    if not is_shared:
        return _relay_through_chief(workers, folder, contents, pieces)

    def write_own() -> Files:
        return {
            file: write_file(storage.join(folder, file), {name: pieces.pop(name) for name in names})
            for file, names in contents.items()
        }

    return {file: entry for files in workers.run_on_all(write_own) for file, entry in files.items()}


def _relay_through_chief(
    workers: Workers, folder: str, contents: Mapping[str, Sequence[str]], pieces: Pieces
) -> Files:
    """The chief holds one of another worker's files at a time."""
    files: Files = {}

    def relay_file(rank: int, file: str, outlines: dict[str, Any]) -> None:
        received = {}
        for name, outline in outlines.items():
            piece = pieces.pop(name) if rank == workers.rank else _empty_piece(*outline)
            if rank != 0:
                workers.hosts.merge(piece.values)
            received[name] = piece
        write = functools.partial(write_file, storage.join(folder, file), received)
        files[file] = workers.run_on_chief(write)

    own = {file: {name: _outline(pieces[name]) for name in names} for file, names in contents.items()}
    for rank, outlines_by_file in enumerate(workers.hosts.all_gather(own)):
        for file, outlines in outlines_by_file.items():
            relay_file(rank, file, outlines)
    return files


def _outline(piece: Piece) -> list[Any]:
    return [piece.values.shape, piece.values.dtype.name, piece.start, piece.shape]


def _empty_piece(own_shape: list[int], dtype: str, start: int, shape: list[int]) -> Piece:
    return Piece(np.zeros(own_shape, dtype), start, tuple(shape))
