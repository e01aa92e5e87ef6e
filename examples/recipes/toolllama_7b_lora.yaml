# ToolLLaMA-7B as a LoRA adapter, with the paper's settings. Give --model, --data and --output.
# It needs one 48 GB GPU, or 24 GB with a batch of 1 and accumulation of 8; docs/training.md has the estimate.
lora: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
zero_stage: 2
bf16: true
gradient_checkpointing: true
source_model_max_length: 2048
model_max_length: 8192
epochs: 5
batch_size: 4
gradient_accumulation_steps: 2
learning_rate: 5.0e-5
lr_scheduler_type: cosine
warmup_ratio: 0.04
weight_decay: 0
