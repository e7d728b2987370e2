"""The two back ends, and the shard-local contract that both fulfil."""
