target:
  kind: databricks
  cloud: aws                          # or azure, gcp
  volume:                             # required: as in /Volumes/CATALOG/SCHEMA/NAME
  # profile: DEFAULT                  # default: the SDK's usual sign-in
  cluster: job                        # or all_purpose, or the id of one of yours
  nodes: 2                            # workers
  machine: g5.xlarge

limits:
  max_duration: 2h
