"""Data parallelism over flat parameters: DDP and ZeRO-1 in data_parallel.py, FSDP (ZeRO-3) in fsdp.py."""
