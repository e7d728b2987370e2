# A tiny model learns to count on from a hexadecimal digit, while the controller holds its KL at the target.
model: builtin
prompts: builtin
reward: count-up
output: runs/quickstart
tp: 2
pp: 2
steps: 150
batch_size: 64
group_size: 8
micro_batch_size: 64
max_new_tokens: 8
lr: 3e-3
kl_coef: 0.3
kl_target: 0.3
