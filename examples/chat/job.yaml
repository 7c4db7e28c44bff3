# Teaches a small chat model to turn a customer's message into a ticket. The rows are made up.
name: tickets
data:
  source: tickets.jsonl
model:
  name: hf:HuggingFaceTB/SmolLM2-135M-Instruct
train:
  task: sft
  epochs: 2
  lr: 1e-3                    # so few rows need larger steps than the default's
