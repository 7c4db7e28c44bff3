target:
  kind: aws
  gpu: l4                     # the cheapest machine that has one; see `gpuflow offers`
  # region: us-east-1         # default: that of your AWS profile
  # nodes: 2
  # spot: true                # cheaper; a node that is taken away is replaced

limits:                       # see `gpuflow plan`
  max_duration: 2h
  max_cost: 10                # US dollars
