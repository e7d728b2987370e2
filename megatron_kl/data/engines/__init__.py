"""The responses of inference engines: their tokens, their keep sets, and their top logprobs as a teacher."""
