"""Models in Hugging Face's layout. Importing this package needs the `language` extra."""

from .pretrained import Pretrained

__all__ = ["Pretrained"]
