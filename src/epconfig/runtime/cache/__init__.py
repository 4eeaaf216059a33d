"""`cache_dir`: what one start has worked out, kept for the next. Losing any of it costs only time."""
