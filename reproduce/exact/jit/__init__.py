"""A tracing JIT compiler, which fuses a tensor function into one CPU loop with a bit-identical result."""
