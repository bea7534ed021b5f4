"""One self-contained HTML page about what has been tuned."""
