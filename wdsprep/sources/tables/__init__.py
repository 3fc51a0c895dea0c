"""Sources whose samples are rows: parquet, URL lists and COCO. Joins and metadata files read tables too."""
