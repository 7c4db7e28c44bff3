# Keras on two nodes, which find each other by TF_CONFIG. Its TensorBoard files give the curves.
name: keras
target:
  nodes: 2
data:
  source: sklearn:digits
train:
  command: python train.py    # TensorFlow wants one process on a node, for all its GPUs
  args:
    - --data=$GPUFLOW_DATA_DIR/digits.csv.gz
    - --out=$GPUFLOW_OUTPUT_DIR
environment:
  requirements: requirements.txt
