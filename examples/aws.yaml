# The smallest real job on AWS: one T4 for about a quarter of an hour.
#   gpuflow plan examples/aws.yaml
#   gpuflow run examples/aws.yaml
name: digits-aws
target:
  kind: aws
  zones: [us-east-1a, us-east-1b]         # tried in order; default: those of your region
  nodes: 1
  machine: g4dn.xlarge
  # For a cluster: nodes: 2, machine: p4d.24xlarge, efa: true, instance_store: true
data:
  source: sklearn:digits
train:
  epochs: 20
  batch_size: 32
limits:
  max_duration: 1h
  max_cost: 2
