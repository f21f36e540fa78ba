"""The trained screen model: its manifest, tokenizer, stages and learned corrections."""
