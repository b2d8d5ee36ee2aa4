"""Whether a checkpoint needs more range than float16 has. No weights are fetched to find out."""

from pathlib import Path

from trainer.hub.architecture import HeadRequest
from trainer.hub.files import lookup
from trainer.hub.pretrained import Pretrained, came_in_bfloat16
from trainer.runtime.precision import RangeNeed


def range_need(name: str, revision: str | None) -> RangeNeed:
    config = lookup.stored_config(name, revision)
    spec = Pretrained(name, config).architecture(HeadRequest("none")).spec
    if spec.overflows_float16:
        return RangeNeed.OVERFLOWS_FLOAT16
    folder = Path(name).expanduser()
    weight_files = lookup.weight_files(folder) if folder.is_dir() else []
    return RangeNeed.STORED_IN_BFLOAT16 if came_in_bfloat16(config, weight_files) else RangeNeed.NONE
