"""Speculative decoding: drafters guess the next tokens, and one decoder pass checks them all."""
