"""A gin file imports this, so that the job runs as it would under `trainer.run`."""

from trainer.runtime import restart

restart.is_allowed = lambda: False
