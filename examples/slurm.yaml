# MNIST on two nodes with a GPU each. On a login node, leave out the --set:
#   gpuflow run examples/slurm.yaml --set target.login=me@cluster
name: mnist-slurm
target:
  kind: slurm
  nodes: 2
  gpus: 1
  cpus: 2
  time: 30m
data:
  source: torchvision:MNIST
train:
  epochs: 5
  lr_schedule: cosine
