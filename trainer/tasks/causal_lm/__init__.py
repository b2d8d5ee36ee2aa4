"""Causal language modelling: continued pre-training and supervised fine-tuning (SFT)."""
