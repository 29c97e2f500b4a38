"""Tool calls: the options, the prompt that offers functions, and the calls in an answer."""
