"""`visum bench`: speed by stage and by op, beside the machine's ceilings and beside llama.cpp."""
