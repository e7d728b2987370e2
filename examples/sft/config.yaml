# Teach SmolLM2 a terse manner from chats of two turns, with the exact KL to the model that it starts as.
# The chats are model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sft: examples/sft/chats.jsonl
eval_prompts: examples/sft/held_out.jsonl
output: runs/sft
steps: 8
batch_size: 4
lr: 5e-5
kl_coef: 0.1
save_interval: 0
