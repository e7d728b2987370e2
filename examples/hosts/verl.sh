#!/usr/bin/env bash
# verl's Megatron engine with the fused head, an adaptive coefficient and a lagged reference. Pass your recipe's overrides.
set -euo pipefail
export MEGATRON_KL=kl_estimator=k3+,kl_target=0.002,kl_penalty_step_lag=16
# The driver reads the variable above. Ray's workers get it through their runtime environment.
python -m verl.trainer.main_ppo model_engine=megatron \
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.actor.kl_loss_coef=0.01 \
    "+ray_kwargs.ray_init.runtime_env.env_vars.MEGATRON_KL='$MEGATRON_KL'" "$@"
