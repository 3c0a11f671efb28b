"""From a kernel in the loop form to LLVM IR."""
