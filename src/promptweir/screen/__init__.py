"""The screen: detectors that check text on a CPU, without the protected model."""
