# A gpuflow job. Relative paths count from this file.
name: digits

# TARGET

data:
  # sklearn:digits, torchvision:MNIST, or the path or URL of images, a table, arrays or an archive
  source: sklearn:digits
  # label: species            # a table's label column
  # split: {fraction: 0.2}    # held out for scoring, unless the data has a test part

model:
  name: mlp                   # mlp, cnn, a torchvision classifier, timm:NAME, or file.py:function
  # pretrained: true
  # To fine-tune a language model on a JSONL file, delete the train section, and name one:
  # name: hf:HuggingFaceTB/SmolLM2-135M-Instruct

train:
  strategy: ddp               # or average or diloco for a slow network, or fsdp for a large model
  epochs: 10
  # task: regression          # if the label is a number
  # early_stop: {patience: 3} # keeps the best epoch's weights
  batch_size: 32              # per process
  lr: 0.05
  lr_schedule: cosine
  precision: auto             # bf16 or fp16 on a GPU, and fp32 on the CPU
  checkpoint: {every: 5m}
  # To run your own torchrun script instead, replace the lines above with:
  # script: train.py
  # args: [--data, $GPUFLOW_DATA_DIR, --out, $GPUFLOW_OUTPUT_DIR]

# environment:
#   requirements: requirements.txt
#   image: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime    # to run in a container
#   env: {WANDB_MODE: offline}
#   secrets: {HF_TOKEN: "env:HF_TOKEN"}

# For `gpuflow serve` and `gpuflow deploy`:
# schedule: {cron: "0 3 * * 1", timezone: UTC}

# A model that is clearly worse than the champion is rejected. To ask for more:
# gate:
#   min: {accuracy: 0.9}
#   compare: {metric: f1, tolerance: 0.002}
