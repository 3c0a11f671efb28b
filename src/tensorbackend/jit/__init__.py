"""`jit`: traces kept for reuse, each behind generated code that checks a call, runs it and builds its result."""
