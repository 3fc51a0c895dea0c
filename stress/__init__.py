"""Programs that try to break wdsprep: faults in running jobs, and random input."""
