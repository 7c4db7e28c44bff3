# MNIST on two pods with a GPU each:
#   gpuflow run examples/kubernetes.yaml --set store=s3://BUCKET/gpuflow
name: mnist-kubernetes
store: s3://my-bucket/gpuflow
target:
  kind: kubernetes
  nodes: 2
  gpus: 1
  cpus: 2
  memory: 8Gi
data:
  source: torchvision:MNIST
train:
  epochs: 5
  lr_schedule: cosine
limits:
  max_duration: 1h
