"""The shipped sample of Fashion-MNIST. README.md and LICENSE beside this file give its credit."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("sample.npz")
CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
