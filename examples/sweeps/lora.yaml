# Each trial trains an adapter, then runs it. Make the rows first:
#   toolgrove preprocess --task flaky --task_cases 32 --output rows.jsonl
train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: rows.jsonl
  lora: true
  lora_target_modules: all-linear
  bf16: true
  epochs: 1
  batch_size: 6
  gradient_accumulation_steps: 1
infer:
  task: flaky
  temperature: 0
  max_new_tokens: 64
  max_model_calls: 5
tune_on: {task_cases: 16}
test_on: {task_cases: 30}
space:
  train.learning_rate: [1.0e-3, 3.0e-3]
  train.lora_r: [4, 16]
