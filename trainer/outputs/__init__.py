"""The output folder: which files are ours, who may write there, and the results that a job leaves."""
