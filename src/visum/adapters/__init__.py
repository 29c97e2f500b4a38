"""LoRA adapters: reading them, and merging them into a model's tensors."""
