"""These limits on a teacher's top logprobs hold for the ops and for the readers of files alike."""

MISSING_LOGPROB = -9999.0  # what OpenAI-style servers write for a logprob of -inf, or for none
MAX_PROBABILITY_SUM = 1.02  # logprobs that were once rounded to bf16 can sum to nearly this
MAX_DISAGREEMENT = 0.5  # between two logprobs of one token by one teacher, which two passes in bf16 may have made
