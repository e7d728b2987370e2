# Teach SmolLM2 to give short, right answers. The reward is the F1 score of its words against the answer's.
# The questions and answers are model-labelled.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: examples/smollm2/questions.jsonl
reward: f1
output: runs/smollm2
steps: 60
batch_size: 16
group_size: 4
max_new_tokens: 10
lr: 5e-6
distributed_optimizer: true
kl_coef: 0.1
kl_target: 0.8
