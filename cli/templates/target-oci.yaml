target:
  kind: oci                   # in the region and compartment of your OCI profile
  gpu: a10                    # the cheapest machine that has one; see `gpuflow offers`
  # nodes: 2
  # spot: true                # cheaper; a node that is taken away is replaced

limits:                       # see `gpuflow plan`
  max_duration: 2h
  max_cost: 10                # US dollars
