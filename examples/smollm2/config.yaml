# Teach SmolLM2 to give short, right answers. The reward is the F1 score of its words against the answer's.
# The questions and answers are model-labelled.
model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: examples/smollm2/questions.jsonl
eval_prompts: examples/smollm2/held_out.jsonl
eval_interval: 10
reward: f1
output: runs/smollm2
save_rollouts: true
steps: 60
batch_size: 32
group_size: 4
micro_batch_size: 32
max_new_tokens: 4
stop: ["\n", "."]
lr: 1e-5
kl_estimator: full
kl_coef: 0.15
kl_target: 1.0
