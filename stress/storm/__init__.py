"""The parts of stress/chaos.py."""
