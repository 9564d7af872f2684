"""Image classification: MNIST, and anything shaped like it."""
