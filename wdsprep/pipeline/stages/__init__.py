"""The steps from a unit to its batches, one to a file. `pipeline/unit.py` joins them.

read > select > group > decode > prepare
"""
