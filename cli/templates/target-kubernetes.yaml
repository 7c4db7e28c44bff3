store:                                # required: a bucket's URL, or the folder of target.claim

target:
  kind: kubernetes
  # context: lab                      # default: as for kubectl
  # namespace: ml
  nodes: 1                            # pods
  gpus: 1                             # these three are for each pod
  cpus: 4
  memory: 16Gi
  # queue: team                       # Kueue's
  # tolerations: [{key: nvidia.com/gpu, operator: Exists}]

limits:
  max_duration: 2h                    # Kubernetes ends the pods then
