target:
  kind: aws
  zones: [us-east-1a, us-east-1b]     # tried in order
  allow_from: [203.0.113.7/32]        # your address: the only one that may reach SSH
  nodes: 1
  machine: g6.xlarge                  # or, for the cheapest that has one, gpu: l4
  # spot: true                        # cheaper; a node that is taken away is replaced
  # groups: [{name: worker, nodes: 3}]

limits:                               # see `gpuflow plan`
  max_duration: 2h
  max_cost: 10                        # US dollars
