# One `infer` run on Kubernetes, with KubeRay 1.6 or later. docs/cluster.md says what to prepare.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: toolgrove-infer
spec:
  entrypoint: >-
    toolgrove infer --queries /data/G1_instruction.json --output s3://your-bucket/runs/g1
    --model Qwen/Qwen2.5-7B-Instruct --method DFS_woFilter_w2 --device cuda --num_replicas 4
  # A second try resumes the run.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: head
              image: your-registry/toolgrove
              envFrom: [{secretRef: {name: toolgrove}}]
              resources: {limits: {cpu: 4, memory: 16Gi}}
              volumeMounts: [{name: data, mountPath: /data}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: toolgrove-data}}]
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: your-registry/toolgrove
                envFrom: [{secretRef: {name: toolgrove}}]
                resources: {limits: {cpu: 8, memory: 48Gi, nvidia.com/gpu: 1}}
