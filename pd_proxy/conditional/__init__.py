"""Conditional disaggregation: which prompts a decoder prefills for itself. No I/O."""
