"""The recommender's model: a catalogue, a vector for each item, and an encoder of histories."""
