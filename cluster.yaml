# A cluster on AWS, for `ray up cluster.yaml` from the repository's root. docs/cluster.md says what to prepare.
cluster_name: toolgrove
auth_mode: token
max_workers: 20
idle_timeout_minutes: 5

# Ray's security group opens SSH alone to the outside. `ray dashboard cluster.yaml` tunnels to the dashboard.
provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config: &node
      InstanceType: m7i.2xlarge
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: {Name: toolgrove-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      <<: *node
      InstanceType: m7i.4xlarge
      IamInstanceProfile: {Name: toolgrove-worker}
  gpu:
    min_workers: 0
    max_workers: 16
    # Four L40S cards of 48 GB: each holds a 7B model in 16 bits, and its cache.
    resources: {CPU: 48, GPU: 4}
    node_config:
      <<: *node
      InstanceType: g6e.12xlarge
      IamInstanceProfile: {Name: toolgrove-worker}

file_mounts:
  ~/toolgrove: .
cluster_synced_files: []
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev build-essential
  - python3 -m venv ~/venv
  - cd ~/toolgrove && ~/venv/bin/pip install -c constraints.txt -e . boto3
  # Both builds of FAISS provide one module, so on a GPU node the first has to go.
  - if nvidia-smi -L; then ~/venv/bin/pip uninstall -y faiss-cpu faiss-gpu && ~/venv/bin/pip install faiss-gpu; fi
  - grep -q venv/bin/activate ~/.bashrc || echo 'source ~/venv/bin/activate' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# A job without --working-dir runs in the head's folder, so the head starts in the project's.
head_start_ray_commands:
  - ray stop
  - >-
    cd ~/toolgrove && ulimit -n 65536 && ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - cd ~/toolgrove && ulimit -n 65536 && ray start --address=$RAY_HEAD_IP:6379
