"""Code memory, the code cache, plans and their native driver, entry stubs and the thread pool."""
