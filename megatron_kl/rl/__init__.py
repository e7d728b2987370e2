"""This package has the algorithms. They know nothing of Megatron, and take process groups as arguments."""
