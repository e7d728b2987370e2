# Distil SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, on the student's own samples. There is no reward, so the
# loss is the exact KL(student || teacher) at every sampled token. The prompts are model-written.
# They are already in chat form, without the default system message, which would double their length.
model: HuggingFaceTB/SmolLM2-135M-Instruct
ref_model: HuggingFaceTB/SmolLM2-360M-Instruct
prompts: examples/distill/prompts.jsonl
output: runs/distill/train
steps: 26
batch_size: 16
max_new_tokens: 24
lr: 1e-4
save_interval: 0
