"""The contract between models and back ends."""
