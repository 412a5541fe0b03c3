"""The pretended GPU: code sees CUDA, NCCL and flash attention, and the CPU and gloo do the work.

`cuda` is another name for the CPU. torch's own Python is told the truth, so it chooses kernels that
exist, and all other code is told of GPUs. `pretending.pretend_gpus` turns it on.

This package names no trainer. It is loaded into a command's own environment, so it imports only
torch and runs on Python 3.9. `seqcheck script` pastes it, so no two of its files share a top-level
name, and nothing happens as a file is imported.
"""
