"""This package has the commands."""
