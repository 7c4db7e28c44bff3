# One T4 on Vertex AI.
#   gpuflow plan examples/vertex.yaml
#   gpuflow run examples/vertex.yaml --set target.project=PROJECT --set store=gs://BUCKET/gpuflow
name: digits-vertex
store: gs://my-bucket/gpuflow             # the job reads and writes it directly
target:
  kind: vertex
  project: my-project
  regions: [us-central1, us-east1]        # tried in order
  machine: n1-standard-4
  gpu: t4
  # groups: [{name: worker, nodes: 2}]    # two more, if your quota has room
data:
  source: sklearn:digits
train:
  epochs: 20
  batch_size: 32
limits:
  max_duration: 1h
  max_cost: 3
