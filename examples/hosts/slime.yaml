megatron_kl:
  kl_estimator: k3+
  kl_target: 0.002
  kl_penalty_step_lag: 16
