"""Sequence classification, regression and cross-encoder reranking."""
