"""What the Hugging Face targets share. Most of these modules import transformers and torch."""

TRL_LIBRARIES = ("trl", "transformers", "accelerate", "datasets")
