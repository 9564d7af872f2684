"""Language modelling: a character model from scratch, or GPT-2 and the Llama family from Hugging Face weights."""
