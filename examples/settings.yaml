# toolgrove infer --config examples/settings.yaml --output_answer_file runs/first
input_query_file: examples/queries.jsonl
tools: examples/tools.py
model_path: ibm-granite/granite-4.0-350m
method: DFS_woFilter_w2
