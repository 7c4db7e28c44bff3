# The smallest real job on OCI: one A10 for about a quarter of an hour.
# It needs the dynamic group that docs/clouds.md describes.
#   gpuflow plan examples/oci.yaml
#   gpuflow run examples/oci.yaml
name: digits-oci
target:
  kind: oci                               # in the region and compartment of your OCI profile
  nodes: 1
  machine: VM.GPU.A10.1
  # For a cluster: nodes: 2, machine: BM.GPU4.8, rdma: compute_cluster, image: one with OFED
data:
  source: sklearn:digits
train:
  epochs: 20
  batch_size: 32
limits:
  max_duration: 1h
  max_cost: 3
