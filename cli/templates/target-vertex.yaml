store:                                # required: a gs:// URL, as the job can reach no other kind

target:
  kind: vertex
  project:                            # required: the project's id
  regions: [us-central1]              # tried in order
  machine: g2-standard-8              # the primary
  # groups: [{name: worker, nodes: 3}]
  # spot: true

limits:                               # see `gpuflow plan`
  max_duration: 2h
  max_cost: 10                        # US dollars
