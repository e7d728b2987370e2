"""Collectives over explicit process groups, and errors that all ranks share."""
