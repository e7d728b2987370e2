#!/usr/bin/env bash
# verl's Megatron engine with the fused head, and an adaptive coefficient against its own reference. Pass a recipe's overrides.
# Add kl_ref_reset_interval=100 for a reference that follows the policy: that keeps two copies of the trained weights in
# host memory, and adds one to each checkpoint.
set -euo pipefail
export MEGATRON_KL=${MEGATRON_KL:-kl_coef=0.001,kl_estimator=k3+,kl_target=0.01}
python -m verl.trainer.main_ppo model_engine=megatron "$@" actor_rollout_ref.actor.use_kl_loss=True
