"""How a picture becomes views for a tower and a stretch of the prompt."""
