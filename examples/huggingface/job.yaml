# Hugging Face's Trainer on two nodes. Its trainer_state.json gives the curves, and its
# eval_results.json the scores.
name: huggingface
target:
  nodes: 2
data:
  source: sklearn:digits
train:
  script: train.py
  args:
    - --data=$GPUFLOW_DATA_DIR/digits.csv.gz
    - --output_dir=$GPUFLOW_CHECKPOINT_DIR
    - --model_dir=$GPUFLOW_OUTPUT_DIR
environment:
  requirements: requirements.txt
