"""Sentence embeddings, trained with InfoNCE or CoSENT."""
