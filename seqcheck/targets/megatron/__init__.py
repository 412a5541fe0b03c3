"""What the Megatron targets share. These modules import Megatron-Core, so they load late."""
