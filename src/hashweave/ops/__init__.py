"""Operators registered with PyTorch. They are private: call `hashweave.functional` or a layer."""
