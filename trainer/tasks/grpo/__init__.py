"""Reinforcement learning with group relative policy optimisation (GRPO)."""
