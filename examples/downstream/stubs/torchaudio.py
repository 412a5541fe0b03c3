"""LLaMA-Factory imports torchaudio, whose wheels do not load beside a CPU build of torch."""
