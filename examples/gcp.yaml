# The smallest real job on GCP: one L4 for about a quarter of an hour.
#   gpuflow plan examples/gcp.yaml
#   gpuflow run examples/gcp.yaml
name: digits-gcp
target:
  kind: gcp                               # in the project that gcloud is set to
  zones: [us-central1-a, us-central1-b]   # tried in order; default: those of your region
  nodes: 1
  machine: g2-standard-8
  # reservation: true                     # or the name of one that you have
  # groups: [{name: worker, nodes: 3, spot: true}]
# fallbacks:
#   - {kind: aws, gpu: l4}
data:
  source: sklearn:digits
train:
  epochs: 20
  batch_size: 32
limits:
  max_duration: 1h
  max_cost: 2
