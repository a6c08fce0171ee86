"""What is kept in files: the cache, and the weights that buckets share. Knows no provider."""

from dynshape._runtime.cache.upkeep import CacheContents, CacheEntry, list_cache, prune_cache

__all__ = ["CacheContents", "CacheEntry", "list_cache", "prune_cache"]
