"""Models and data in Hugging Face's formats. The modules of this package need the `language` extra."""

import os

# Or importing transformers says that models won't be available without PyTorch. Only its tokenizers are used here.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
