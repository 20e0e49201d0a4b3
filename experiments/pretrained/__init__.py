"""Pretrained backbones: checkpoints, fine-tuning, cached activations and reduced precision."""
