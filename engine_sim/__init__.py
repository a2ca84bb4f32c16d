"""Simulated vLLM engines. No model runs here.

This package imports nothing from the proxies, so that it cannot share their bugs.
"""
