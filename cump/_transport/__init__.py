"""Queues and what travels in them: endpoints, pickling, shared memory and an adapter for each framework."""
