"""Turns a model's embeddings and linear layers into hashed ones on one memory."""
