"""How the ranks of a job find their devices, share the units and talk to each other."""
