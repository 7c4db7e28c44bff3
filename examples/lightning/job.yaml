# PyTorch Lightning on two nodes. Its metrics.csv, or its TensorBoard files, give the curves.
name: lightning
target:
  nodes: 2
data:
  source: sklearn:digits
train:
  script: train.py
  args:
    - --data=$GPUFLOW_DATA_DIR/digits.csv.gz
    - --nodes=$GPUFLOW_NUM_NODES
    - --checkpoints=$GPUFLOW_CHECKPOINT_DIR
    - --out=$GPUFLOW_OUTPUT_DIR
environment:
  requirements: requirements.txt
