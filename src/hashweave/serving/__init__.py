"""Saved models: writing, loading and scoring."""
