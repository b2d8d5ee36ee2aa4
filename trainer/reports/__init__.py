"""What a run tells people: its report, a comparison, the learning-rate plot and the model card."""

from trainer.reports.card import model_card
from trainer.reports.comparison import comparison_page
from trainer.reports.rates import rate_report
from trainer.reports.run import run_report

__all__ = ["comparison_page", "model_card", "rate_report", "run_report"]
