"""What the test suites share. Spawned children import this too, so it loads neither torch nor cump."""
