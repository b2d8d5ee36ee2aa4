"""A ~ in Run.output_dir. Inside gin's quotes, no shell expands it."""

import dataclasses
import os

from trainer.config import Config
from trainer.migrations.tilde_folders import find_misplaced_run


def with_home_expanded(config: Config) -> Config:
    written = config.run.output_dir or ""
    folder = os.path.expanduser(written)
    if folder == written:
        return config
    folder = find_misplaced_run(written, folder) or folder
    return dataclasses.replace(config, run=dataclasses.replace(config.run, output_dir=folder))
