"""The pass of `encode`: how its ranks find their devices, load their models and start on the units."""
