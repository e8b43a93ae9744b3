"""What to keep. A scorer ranks one layer's tokens; an allocation decides how many each head and layer keeps."""
