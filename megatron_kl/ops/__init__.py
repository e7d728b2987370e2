"""Tensors in, tensors out. Knows nothing of Megatron, and takes process groups as arguments."""
