# The model's own recipe: classic for a recurrent model, and AdamW for any other.
