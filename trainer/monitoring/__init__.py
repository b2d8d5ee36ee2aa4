"""Monitoring of a run: metrics files, TensorBoard, the console, throughput and the profiler."""
