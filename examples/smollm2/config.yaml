# Teach SmolLM2 to give short, right answers. The reward is the F1 score of its words against the answer's.
# The questions and answers are model-labelled.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: examples/smollm2/questions.jsonl
reward: f1
output: runs/smollm2
steps: 40
batch_size: 32
group_size: 8
micro_batch_size: 16
max_new_tokens: 4
lr: 1e-5
distributed_optimizer: true
kl_coef: 0.02
kl_target: 1.0
kl_horizon: 64
