"""A training run. trainer.py resumes, saves and exports it, and loop.py takes its steps."""
