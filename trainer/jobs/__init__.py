"""A job put together from its config: its task, its datasets, and its model on the devices."""

COMMITS = "commits"  # in job.json: the commit of each hub model, by its `commit_key`
