# Two teachers by domain, for verl or slime: MEGATRON_KL=kl_estimator=full,kl_domains=/shared/domains.yaml
math:
  sources: [openai/gsm8k, math_dapo] # verl's data_source, or slime's metadata["source_name"]
  ref_checkpoint: /models/math-teacher
  kl_coef: 1.0
code: # without sources, a domain takes the samples of its own name
  ref_checkpoint: /models/code-teacher
  kl_coef: 0.5
chat: # without a ref_checkpoint, it has the host's reference
  kl_coef: 0.001
  kl_target: 0.01
no_kl: [puzzles]
