"""`KLRegularizer`, and the passes of one rollout batch."""
