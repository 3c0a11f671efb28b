"""The suite that every backend must pass. Run it with `tensorbackend conformance`; its modules are internal."""
