"""Sending functions and classes, by value where the other side cannot import them."""
