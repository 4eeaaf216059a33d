"""Measuring configs, and searching for faster settings. Every session lives in a child process."""
