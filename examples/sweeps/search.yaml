# Which search suits suppliers that are often down? All trials share one deployment of the model.
infer:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  task: flaky
  max_new_tokens: 64
  max_model_calls: 10
tune_on: {task_cases: 16}
test_on: {task_cases: 30}
space:
  method: [DFS_woFilter_w2, CoT@3]
  temperature: [0.3, 1.0]
asha: {first: 8}
