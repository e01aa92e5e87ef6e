# toolgrove infer --config examples/settings.yaml --output runs/first
queries: examples/queries.jsonl
tools: examples/tools.py
model: ibm-granite/granite-4.0-350m
method: DFS_woFilter_w2
