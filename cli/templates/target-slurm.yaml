target:
  kind: slurm
  # login: me@cluster                 # default: this machine is a login node
  # partition: gpu
  # account: my-project
  nodes: 1
  gpus: 1                             # these three are for each node
  cpus: 4
  memory: 16G
  time: 4h                            # of each allocation; the job is then queued again
  # modules: [cuda]
  # options: [--constraint=a100]
