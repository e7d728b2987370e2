"""This package has collectives over explicit process groups, and errors that all ranks share."""
