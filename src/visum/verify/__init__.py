"""Comparing visum with a reference, stage by stage."""
