"""A model's weights: streamed into live models, or loaded once for every process."""
