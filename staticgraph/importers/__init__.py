"""Reading models that other programs wrote."""
