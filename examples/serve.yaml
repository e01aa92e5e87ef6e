# The service on a running Ray cluster that has Toolgrove installed: `serve deploy examples/serve.yaml`.
proxy_location: HeadOnly
http_options:
  # For another address, set TOOLGROVE_TOKEN where the head starts. Without it, other machines are refused.
  host: 127.0.0.1
  port: 5000

applications:
  - name: toolgrove
    route_prefix: /
    import_path: engine:serve_app
    # The flags of `toolgrove serve`. Paths are read on the cluster.
    args:
      model: ibm-granite/granite-4.0-350m
      task: flaky
      method: DFS_woFilter_w2
      max_replicas: 2
      max_agents: 2
