"""The runtime: everything that has tasks, queues or caches."""
