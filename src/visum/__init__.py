"""Vision-language models on your own machine."""
