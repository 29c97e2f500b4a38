"""How models write boxes and points."""
