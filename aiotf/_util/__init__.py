"""Small helpers that import nothing else of aiotf but its errors and `_platform`. Any thread may call them."""
