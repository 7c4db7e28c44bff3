target:
  kind: ssh
  hosts:                              # required: a list of USER@HOST, or names from ~/.ssh/config
  # key: ~/.ssh/id_ed25519            # default: the agent and ~/.ssh/config
  # known_hosts: ~/.ssh/known_hosts   # host keys are always checked
  # gpus: 1                           # expected per node; 0 trains on the CPU
  allow_install: false                # may gpuflow install an NVIDIA driver where none fits?
  allow_reboot: false                 # may it reboot a host to load that driver?
  # min_nodes: 1                      # go on with fewer if a host is lost for good
