# A short round of step-level DPO after small_sft.yaml.
bf16: true
epochs: 1
batch_size: 4
gradient_accumulation_steps: 1
learning_rate: 5.0e-6
dpo_beta: 0.1
eval_fraction: 0
