"""Lists of image URLs, which img2dataset downloads."""
