"""From a file's bytes to upright sRGB pixels of the size that the encoders want."""
