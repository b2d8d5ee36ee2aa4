"""Weights in flat buffers, and their collectives: replicated as in DDP, or sharded as in ZeRO-1 and FSDP."""
