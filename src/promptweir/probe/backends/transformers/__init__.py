"""The backend for Hugging Face transformers models, on torch."""
