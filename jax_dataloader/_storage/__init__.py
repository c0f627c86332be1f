"""Where files lie: stores, listing, retries, the cache and the index."""
