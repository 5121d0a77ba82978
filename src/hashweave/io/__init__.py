"""What hashweave stores: model folders, checkpoints, and the tables and plots beside them."""
