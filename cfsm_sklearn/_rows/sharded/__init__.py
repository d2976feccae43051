"""Rows in shards on a Dask cluster. This process keeps a few numbers for each shard."""
