# ToolLLaMA-7B, every weight, with the paper's settings. Give --model, --data and --output.
# It needs two 80 GB GPUs, or four or more of 48 GB; docs/training.md has the estimate.
zero_stage: 3
bf16: true
tf32: true
gradient_checkpointing: true
source_model_max_length: 2048
model_max_length: 8192
epochs: 2
batch_size: 2
gradient_accumulation_steps: 8
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.04
weight_decay: 0
