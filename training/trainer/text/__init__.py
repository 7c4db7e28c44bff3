"""Fine-tunes the models of transformers. Only jobs with an hf: model import this."""
