"""Ids that are gathered besides the label: `ids`, a top-k reference, keep sets, and the policy's own top k."""
