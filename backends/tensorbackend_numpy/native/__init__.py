"""The native runtime: LLVM, the driver that runs steps, and its worker threads."""
