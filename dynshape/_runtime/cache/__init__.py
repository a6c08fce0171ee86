"""What is kept in files: the cache, and the weights that buckets share. Knows no provider."""
