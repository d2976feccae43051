"""Raw rows, held by column in Arrow, and given to the transformers as they came."""
