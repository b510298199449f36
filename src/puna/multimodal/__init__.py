"""Images as model input: decoding, preprocessing and prompt placeholders."""
