"""What a run tells people: its report, the learning-rate plot and the model card."""

from trainer.reports.card import model_card
from trainer.reports.rates import rate_report
from trainer.reports.run import run_report

__all__ = ["model_card", "rate_report", "run_report"]
