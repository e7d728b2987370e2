"""Take over a model's output layer, and score tokens from what reaches it."""
