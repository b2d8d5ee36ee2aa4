"""What a run tells people: its report, a comparison, the learning-rate plot and the model card."""
