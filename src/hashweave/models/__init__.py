"""Click models on a hashed collection."""
