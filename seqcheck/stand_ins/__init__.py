"""All that seqcheck replaces or fakes, such as CUDA kernels, so that GPU libraries run on a CPU."""
