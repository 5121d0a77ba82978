"""Learns codes for trained tables."""
