"""Measurements of pir.py. Run each as `python -m bench.NAME` from the repository's root."""
