"""A user's Megatron model: its chunks, its head, and what a reference's pass keeps of it."""
