"""Speed, memory and agreement with PyTorch on real checkpoints. docs/performance.md has the results."""
