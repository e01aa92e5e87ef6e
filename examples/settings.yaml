# toolgrove infer --config examples/settings.yaml --output_answer_file runs/first
input_query_file: examples/queries.jsonl
tools: examples/tools.py
model_path: HuggingFaceTB/SmolLM2-360M-Instruct
method: DFS_woFilter_w2
max_query_count: 8
max_new_tokens: 128
