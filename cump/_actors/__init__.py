"""Actors: objects that live in workers, as a face on the pool's engine."""
