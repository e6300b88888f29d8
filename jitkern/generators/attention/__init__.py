"""Attention with an online softmax: for many queries, for a few, and backward."""
