"""Where a job runs: devices, strategy, precision, other hosts and signals."""
