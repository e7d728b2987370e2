megatron_kl:
  kl_coef: 0.001 # slime's recipes pass --kl-loss-coef 0, from which a coefficient can't adapt
  kl_estimator: k3+
  kl_target: 0.01
