"""A user's Megatron model: its chunks, its modes, its random streams, and the state that a pass writes."""
