"""A job put together from its config: its task, its datasets, and its model on the devices."""

JOB_FILE = "job.json"  # marks a training run's folder
COMMITS = "commits"  # in that file: the commit of each hub model, by its `commit_key`
