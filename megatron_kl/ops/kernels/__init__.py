"""The back ends, the shard-local contract that they fulfil, and the choice among them."""
