"""Small helpers that import nothing else of aiotf but its errors. Any thread may call them."""
