"""Softmax regression: trained in TensorFlow, scored in a fixed order of summation."""
