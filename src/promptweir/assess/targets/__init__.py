"""The models and applications under test."""
