# Full fine-tuning of a model of a few hundred million parameters, on a CPU.
# Without bfloat16 instructions (AVX-512 BF16 or AMX), float32 is faster: set bf16 to false.
bf16: true
epochs: 1
batch_size: 16
gradient_accumulation_steps: 1
learning_rate: 2.0e-4
warmup_ratio: 0.06
save_steps: 15
