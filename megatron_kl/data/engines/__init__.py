"""This package reads inference engines' responses: their tokens, their keep sets and their top logprobs."""
