"""The folder that a job writes to, on a disk or in an object store."""
